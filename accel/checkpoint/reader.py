"""Reads any part of a checkpoint, holding at most one tensor at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from accel.checkpoint import manifest, values
from accel.checkpoint.region import Region, assemble
from accel.errors import CheckpointError


def state_key(name: str, slot: str) -> str:
    """The key of a parameter's optimizer tensor, such as its "exp_avg"."""
    return f"{name}::{slot}"


@contextmanager
def open_tensors(path: Path) -> Iterator[safe_open]:
    """Open a safetensors file. That library takes only UTF-8 paths, so others go by their descriptor."""
    with open(path, "rb") as file:
        is_utf8 = os.fsencode(path).decode(errors="replace") == str(path)
        with safe_open(path if is_utf8 else f"/dev/fd/{file.fileno()}", framework="pt") as tensors:
            yield tensors


class Checkpoint:
    """One engine's checkpoint, or the object called `entry` in one that `accel.save` wrote.

    A checkpoint with one engine in it needs no `entry`.
    """

    def __init__(self, path: str | os.PathLike[str], entry: str | None = None) -> None:
        self.path = Path(path)
        self.contents = manifest.read(self.path)
        self._key_prefix = ""
        if "objects" in self.contents:
            self._select(entry)
        self.extra: dict[str, Any] = self.contents["extra"]

    def _select(self, entry: str | None) -> None:
        objects = self.contents["objects"]
        engines = [name for name, contents in objects.items() if "optimizer" in contents]
        if entry is None and len(engines) == 1:
            entry = engines[0]
        if entry not in objects:
            fix = "Name them in accel.load(path, {...})" if entry is None else f"It has no {entry!r}"
            raise CheckpointError(f"The checkpoint {self.path} holds {', '.join(map(repr, objects))}. {fix}.")
        self._key_prefix = prefix = f"{entry}/"
        tensors = self.contents["tensors"]
        own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        self.contents = {**self.contents, **objects[entry], "tensors": own}

    @property
    def step(self) -> int:
        return self.contents["step"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.contents["settings"]

    def decode(self, stored: Any) -> Any:
        """A value that `values.encode` put into the manifest."""
        return values.decode(stored, self.read)

    @property
    def names(self) -> list[str]:
        """Every name under which the model holds a saved weight; a tied one has several."""
        return list(self.contents["weights"])

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.contents["tensors"][self._key(name)]["shape"])

    def weight(self, name: str) -> Tensor:
        return self.read(self._key(name))

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check the files against their checksums. Ranks can each take a share."""
        for name, expected in sorted(self.contents["files"].items())[share::shares]:
            try:
                size = (self.path / name).stat().st_size
                if size != expected["bytes"]:
                    raise manifest.damaged(self.path, f"{name} has {size} of its {expected['bytes']} bytes")
                if manifest.file_digest(self.path / name) != expected["sha256"]:
                    raise manifest.damaged(self.path, f"{name} does not match its checksum")
            except OSError as error:
                raise manifest.damaged(self.path, f"{name} cannot be read ({error.strerror})") from error

    def read(self, key: str, region: Region | None = None) -> Tensor:
        """A whole tensor, or the flat values of one region of it."""
        entry = self.contents["tensors"][key]
        dtype = getattr(torch, entry["dtype"])
        parts = list(self._parts(key, region))
        if region is None or any(saved.columns != region.columns for saved, _ in parts):
            whole = assemble(entry["shape"], dtype, ((saved, self._load(key, file)) for saved, file in parts))
            return whole if region is None else region.cut(whole)
        flat = torch.empty(region.stop - region.start, dtype=dtype, device="cpu")
        for saved, file in parts:
            start, stop = max(saved.start, region.start), min(saved.stop, region.stop)
            overlap = self._load(key, file).reshape(-1)[start - saved.start : stop - saved.start]
            flat[start - region.start : stop - region.start] = overlap
        return flat

    def _parts(self, key: str, wanted: Region | None) -> Iterator[tuple[Region, str]]:
        """The saved parts that may overlap the wanted region."""
        for part in self.contents["tensors"][key]["parts"]:
            saved = Region(part["start"], part["stop"], tuple(part["columns"]) if "columns" in part else None)
            comparable = wanted is not None and wanted.columns == saved.columns
            if wanted is None or not comparable or (saved.start < wanted.stop and wanted.start < saved.stop):
                yield saved, part["file"]

    def _load(self, key: str, file: str) -> Tensor:
        if file not in self.contents["files"]:
            raise manifest.damaged(self.path, f"{key} is said to lie in a file that is not listed")
        try:
            with open_tensors(self.path / file) as tensors:
                return tensors.get_tensor(self._key_prefix + key)
        except (OSError, SafetensorError) as error:
            raise manifest.damaged(self.path, f"{file} cannot be read ({error})") from error

    def _key(self, name: str) -> str:
        if name not in self.contents["weights"]:
            raise CheckpointError(
                f"The checkpoint {self.path} has no weight {name!r}: it is another model's."
            )
        return self.contents["weights"][name]
