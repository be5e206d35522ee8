"""Protects the user's files where there is no overlay: a copy of the working folder, and a write guard."""

import errno
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from accel.simulators.imports import AfterImport

_PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

DESCRIPTION = (
    "The script ran in a scratch copy of the working folder, since {cause}. Your files were guarded against "
    "Python's file functions, torch and safetensors, except in caches ({caches}). Other compiled libraries "
    "and other programs could reach files outside the folder, and large ones in it. The network was "
    "not blocked."
)

_MAX_FILE_BYTES, _MAX_TOTAL_BYTES = 64 * 2**20, 512 * 2**20
# Past this many, folders are linked whole and cannot be written in.
_MAX_ENTRIES = 20_000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit events that change a folder's entries: the argument positions of each path and its dir_fd.
_ENTRY_EVENTS = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
}
_CONTENT_EVENTS = ("os.truncate", "os.chmod", "os.utime", "sqlite3.connect")


def make(original: Path, copy: Path) -> None:
    """Large files are links, which `Guard` swaps for copies before they are written."""
    waiting, entries, copied = deque([Path()]), 0, 0
    while waiting:
        folder = waiting.popleft()
        (copy / folder).mkdir()
        with suppress(PermissionError), os.scandir(original / folder) as listing:
            for entry in listing:
                entries += 1
                whole = entries > _MAX_ENTRIES or copy.is_relative_to(entry.path) or entry.name[0] == "."
                if entry.is_dir(follow_symlinks=False) and not whole:
                    waiting.append(folder / entry.name)
                elif _is_small(entry) and copied < _MAX_TOTAL_BYTES:
                    copied += os.path.getsize(shutil.copy2(entry.path, copy / folder / entry.name))
                else:
                    (copy / folder / entry.name).symlink_to(entry.path)


def _is_small(entry: os.DirEntry[str]) -> bool:
    is_readable_file = entry.is_file(follow_symlinks=False) and os.access(entry.path, os.R_OK)
    return is_readable_file and entry.stat().st_size <= _MAX_FILE_BYTES


class Guard:
    def __init__(self, writable: Sequence[Path]) -> None:
        self._writable = [*(Path(os.path.realpath(path)) for path in writable), Path("/dev"), Path("/proc")]

    def install(self) -> None:
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)
        # These write from compiled code, which raises no audit event.
        AfterImport("torch", self._guard_torch)
        AfterImport("safetensors", self._guard_safetensors)

    def _guard_torch(self) -> None:
        writer = sys.modules["torch"].serialization._open_zipfile_writer_file
        writer.__init__ = self._guarded(writer.__init__)
        scripted = sys.modules["torch"].jit.RecursiveScriptModule
        scripted.save = self._guarded(scripted.save)

    def _guard_safetensors(self) -> None:
        library: Any = sys.modules["safetensors"]
        library.serialize_file = self._guarded(library.serialize_file)

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def write(*args: Any, **options: Any) -> Any:
            self._before_writing(
                args[1] if args[1:] else options.get("filename", options.get("f", "")), False
            )
            return function(*args, **options)

        return write

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self._before_writing(arguments[0], keep_content=not arguments[2] & os.O_TRUNC)
        elif event in _CONTENT_EVENTS:
            self._before_writing(arguments[0], keep_content=True)
        elif event == "shutil.rmtree":
            # rmtree deletes through file descriptors, which are not checked, so check its folder.
            self._check(_entry(arguments[0]))
        elif event == "os.mkdir" and os.path.isdir(arguments[0]):
            return
        for path, descriptor in _ENTRY_EVENTS.get(event, ()):
            if arguments[descriptor] in (None, -1):
                self._check(_entry(arguments[path]))

    def _before_writing(self, path: _PathLike | int, keep_content: bool) -> None:
        if isinstance(path, int):
            return
        entry = _entry(path)
        self._check(entry)
        target = Path(os.path.realpath(entry))
        if not self._allows(target):
            if target.is_dir():
                self._check(target)
            entry.unlink()
            if keep_content and target.exists():
                shutil.copyfile(target, entry)

    def _allows(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._writable))

    def _check(self, path: Path) -> None:
        if not self._allows(path):
            advice = "A rehearsal may write only in its copy of the working folder. Give a relative path"
            raise PermissionError(errno.EROFS, advice, str(path))


def _entry(path: _PathLike) -> Path:
    """Where a name really is, without following it if it is a link."""
    folder, name = os.path.split(os.fsdecode(path).rstrip("/") or "/")
    return Path(os.path.normpath(os.path.join(os.path.realpath(folder), name)))
