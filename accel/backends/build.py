"""Compiling C++ on first use, into a cache that ranks and machines can share."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from accel.backends.processor import describe_processor

_SECONDS_ALLOWED = 300


@dataclass(frozen=True)
class Target:
    name: str
    # Sources and headers.
    files: tuple[Path, ...]
    flags: tuple[str, ...]
    # Of whatever else it is compiled against.
    version: str = ""


class BuildError(Exception):
    """Why there is no library."""


def compiler() -> list[str] | None:
    """The command in CXX, or else the first usual one that is installed."""
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["g++"], ["c++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def cached_path(target: Target) -> Path:
    """Named by all that decides the machine code, since one home folder may serve many kinds of processor."""
    processor = describe_processor()
    host = (platform.machine(), platform.libc_ver(), processor.name, sorted(processor.features))
    digest = hashlib.sha256(repr((target.flags, target.version, host)).encode())
    for source in target.files:
        digest.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "accel", f"{target.name}-{digest.hexdigest()[:20]}.so").absolute()


def load_library(target: Target) -> ctypes.CDLL:
    path = cached_path(target)
    with suppress(OSError):
        return _open_intact(path)
    # A cache that is read-only, full or mounted noexec only costs each process its own build.
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _build(target, path)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _build(target, Path(folder, path.name))
    except OSError as error:
        raise BuildError(str(error)) from error


def _open_intact(path: Path) -> ctypes.CDLL:
    """The file ends in its own checksum, because loading one that was cut short kills the process."""
    content = path.read_bytes()
    if hashlib.sha256(content[:-32]).digest() != content[-32:]:
        raise OSError(f"{path} is damaged")
    return ctypes.CDLL(str(path))


def _build(target: Target, path: Path) -> ctypes.CDLL:
    """Ranks that build at once each move a whole file into place, so none sees a part of another's."""
    command = compiler()
    if command is None:
        raise BuildError("no C++ compiler was found")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        sources = [str(file) for file in target.files if file.suffix == ".cpp"]
        command = [
            *command,
            *sources,
            *target.flags,
            "-fPIC",
            "-shared",
            "-fvisibility=hidden",
            "-o",
            str(draft),
        ]
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SECONDS_ALLOWED,
            )
        except subprocess.TimeoutExpired:
            raise BuildError(f"{command[0]} did not finish in {_SECONDS_ALLOWED} s") from None
        if result.returncode:
            errors = [line.strip() for line in result.stderr.splitlines() if "error" in line]
            raise BuildError(
                f"{command[0]} failed ({errors[0] if errors else f'status {result.returncode}'})"
            )
        content = draft.read_bytes()
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)
    return _open_intact(path)
