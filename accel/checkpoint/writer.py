"""Writes a checkpoint so that it appears whole or not at all.

One rank calls `begin`, every rank writes its parts there with a `PartWriter`, and one rank calls `commit`.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, contiguous_format

from accel.checkpoint import manifest
from accel.checkpoint.region import Region
from accel.errors import CheckpointError

# Tensors pass through host memory on their way to a file; this bounds how many at once.
_FILE_BYTES = 2**26


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(
            f"The checkpoint {path} could not be written: {cause}. Earlier checkpoints are "
            "untouched. Free some space, or save to another folder."
        ) from error


def begin(path: Path) -> Path:
    """Make the hidden folder beside `path` in which the checkpoint is put together."""
    with _writing(path):
        if path.exists() and not _may_replace(path):
            raise CheckpointError(
                f"{path} exists and is not a checkpoint, so it is left alone. Use another path."
            )
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        draft.mkdir(parents=True)
    return draft


def _may_replace(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = [entry.name for entry in path.iterdir()]
    others = [name for name in names if not manifest.TENSOR_FILE.fullmatch(name)]
    # A manifest.json with none of our tensor files beside it is somebody else's.
    return not others or (manifest.NAME in others and len(others) < len(names))


class PartWriter:
    """Writes one rank's parts, and lists them for the manifest."""

    def __init__(self, path: Path, draft: Path, rank: int) -> None:
        self._path, self._draft = path, draft
        self._prefix = f"{draft.suffixes[-2][1:]}-rank{rank}"
        # Put before each key, where a checkpoint holds several objects.
        self.key_prefix = ""
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._listing: dict[str, Any] = {"files": {}, "tensors": {}}

    @property
    def _file(self) -> str:
        return f"{self._prefix}-{len(self._listing['files'])}.safetensors"

    def add(self, key: str, shape: Iterable[int], region: Region, values: Tensor) -> None:
        key = self.key_prefix + key
        part = {"file": self._file, "start": region.start, "stop": region.stop}
        entry = {"shape": list(shape), "dtype": str(values.dtype).removeprefix("torch."), "parts": []}
        self._listing["tensors"][key] = entry
        if not values.numel():
            return
        entry["parts"] = [part if region.columns is None else {**part, "columns": region.columns}]
        self._held[key] = values.detach().to("cpu", copy=True, memory_format=contiguous_format)
        self._held_bytes += values.nbytes
        if self._held_bytes >= _FILE_BYTES:
            self._flush()

    def add_whole(self, key: str, values: Tensor) -> None:
        self.add(key, values.shape, Region(0, values.numel()), values)

    def finish(self) -> dict[str, Any]:
        if self._held:
            self._flush()
        return self._listing

    def _flush(self) -> None:
        if not self._draft.is_dir():
            raise CheckpointError(
                f"A rank cannot see {self._draft.parent}, so the checkpoint would be incomplete. "
                "Save to a folder that all nodes share."
            )
        file = self._draft / self._file
        write, postponed = partial(_write_file, self._path, file, self._held), _postponed.get()
        if postponed and postponed.room >= self._held_bytes:
            postponed.room -= self._held_bytes
            postponed.files[file.name] = write
            self._listing["files"][file.name] = None
        else:
            self._listing["files"][file.name] = write()
        self._held, self._held_bytes = {}, 0


def _write_file(path: Path, file: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    with _writing(path):
        save_file(tensors, file)
        # safetensors may make it private, whatever the umask says.
        file.chmod(file.parent.stat().st_mode & 0o666)
        _sync_file(file)
        digest = manifest.file_digest(file)
        _drop_from_cache(file)
        return {"bytes": file.stat().st_size, "sha256": digest}


@dataclass
class Postponed:
    """What is left to do of a save whose tensors wait in host memory."""

    # Bytes that may still wait. A file that does not fit is written at once.
    room: int
    files: dict[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    # The arguments of `commit`, on the rank that called it.
    ending: tuple[Path, Path, list[dict[str, Any]], dict[str, Any]] | None = None

    def write_files(self) -> dict[str, Any]:
        return {name: self.files.pop(name)() for name in list(self.files)}

    def commit(self, written: list[dict[str, Any]]) -> None:
        """`written` has each rank's result of `write_files`."""
        if self.ending:
            path, draft, listings, contents = self.ending
            commit(
                path, draft, [*listings, *({"files": files, "tensors": {}} for files in written)], contents
            )

    def discard(self) -> None:
        if self.ending:
            discard(self.ending[1])


_postponed: ContextVar[Postponed | None] = ContextVar("postponed", default=None)


@contextmanager
def postponing(room: int) -> Iterator[Postponed]:
    """A save within this block only copies its tensors, and leaves the rest to the result."""
    token = _postponed.set(postponed := Postponed(room))
    try:
        yield postponed
    finally:
        _postponed.reset(token)


def commit(path: Path, draft: Path, listings: list[dict[str, Any]], contents: dict[str, Any]) -> None:
    if postponed := _postponed.get():
        postponed.ending = path, draft, listings, deepcopy(contents)
        return
    files: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for listing in listings:
        files.update(listing["files"])
        for key, entry in listing["tensors"].items():
            tensors.setdefault(key, {**entry, "parts": []})["parts"] += entry["parts"]
    with _writing(path):
        (draft / manifest.NAME).write_bytes(manifest.encode({**contents, "files": files, "tensors": tensors}))
        _sync_file(draft / manifest.NAME)
        _sync_folder(draft)
        if path.exists():
            _replace_in_place(path, draft, files)
        else:
            draft.rename(path)
        _sync_folder(path.parent)


def discard(draft: Path) -> None:
    if not ((postponed := _postponed.get()) and postponed.ending):
        shutil.rmtree(draft, ignore_errors=True)


def _replace_in_place(path: Path, draft: Path, files: Iterable[str]) -> None:
    """A folder cannot be replaced atomically. So add the new, differently named files, then the manifest."""
    stale = [entry for entry in path.iterdir() if manifest.TENSOR_FILE.fullmatch(entry.name)]
    for name in [*files, manifest.NAME]:
        _sync_folder(path)
        (draft / name).replace(path / name)
    _sync_folder(path)
    for entry in stale:
        entry.unlink()
    draft.rmdir()


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _drop_from_cache(path: Path) -> None:
    """The next file then reuses these pages, which is cheaper than new ones and evicts no training data."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
