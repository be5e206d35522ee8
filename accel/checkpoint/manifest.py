"""manifest.json: a checkpoint's table of contents, which holds its own checksum."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from accel.errors import CheckpointError, DamagedCheckpointError

NAME = "manifest.json"
FORMAT = "accel-checkpoint"
VERSION = 1
TENSOR_FILE = re.compile(r"[0-9a-f]{8}-rank\d+-\d+\.safetensors")
_MAX_BYTES = 2**30


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def encode(contents: dict[str, Any]) -> bytes:
    # The checksum is over what a reader will parse, in which keys are strings and tuples are lists.
    parsed = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **contents}))
    return json.dumps({**parsed, "sha256": _checksum(parsed)}).encode()


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {folder}. Give the path that was saved to.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is over 1 GiB")
        contents = json.loads(path.read_bytes())
    except PermissionError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. Give this user access.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{NAME} cannot be read ({getattr(error, 'strerror', error)})") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise damaged(folder, f"{NAME} is not an accel manifest")
    version = contents.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, and this accel reads up to {VERSION}. "
            "Upgrade accel."
        )
    if contents.pop("sha256", None) != _checksum(contents):
        raise damaged(folder, f"{NAME} does not match its checksum")
    if not all(TENSOR_FILE.fullmatch(name) for name in contents["files"]):
        raise damaged(folder, f"{NAME} names a file that is no part of a checkpoint")
    return contents


def damaged(folder: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"The checkpoint {folder} is damaged: {cause}. Use an earlier one, or copy it again."
    )
