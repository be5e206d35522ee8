"""Work done once per content: the first process builds an entry, the others wait and then share it."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from accel.errors import DataError

FORMAT = 1  # raise it when the same files would give other entries
_REMEMBER_ABOVE = 64 * 2**20


def cache_folder() -> Path:
    if chosen := os.environ.get("ACCEL_CACHE"):
        return Path(chosen).expanduser() / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel" / "data"


def cached(
    paths: list[Path], recipe: list[Any], build: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` filled for these files' content and this recipe, and the facts it returned."""
    before = [_state(path) for path in paths]

    def build_from_unchanged(folder: Path) -> dict[str, Any]:
        facts = build(folder)
        for path, state in zip(paths, before, strict=True):
            if _state(path) != state:
                raise DataError(
                    f"{path} changed while it was read. Wait until it is written, then try again."
                )
        return facts

    return _entry([recipe, [content_digest(path) for path in paths]], build_from_unchanged)


def content_digest(path: Path) -> str:
    state = _state(path)
    if state[0] <= _REMEMBER_ABOVE:
        return _hash(path)
    # A large corpus is not read again by every rank at every start.
    return _entry(["digest", os.path.realpath(path), state], lambda _: {"sha256": _hash(path)})[1]["sha256"]


def progress_bar(action: str, total_bytes: int) -> "tqdm[Any]":
    seconds = 0.2 if sys.stderr.isatty() else 15  # a log file gets a line now and then
    return tqdm(
        desc=action,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        leave=False,
        delay=seconds,
        mininterval=seconds,
    )


def _entry(key: list[Any], build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    folder = cache_folder() / hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:32]
    if (facts := _facts_if_whole(folder)) is not None:
        return folder, facts
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            facts = _facts_if_whole(folder)
            return folder, _build_whole(folder, build) if facts is None else facts
    except OSError as error:
        raise DataError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set ACCEL_CACHE to a writable folder with room."
        ) from None


def _build_whole(folder: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        facts = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        (partial / "entry.json").write_text(json.dumps({"sizes": sizes, "facts": facts}))
        for name in sizes:
            with open(partial / name, "rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return facts


def _facts_if_whole(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        entry = json.loads((folder / "entry.json").read_bytes())
        if all((folder / name).stat().st_size == size for name, size in entry["sizes"].items()):
            return entry["facts"]
    return None


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return digest.hexdigest()
