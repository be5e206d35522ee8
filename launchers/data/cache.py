"""The token cache, keyed by content. The first process builds an entry, and the others wait and share it."""

import hashlib
import json
import mmap
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout
from tqdm import tqdm

from accel.errors import DataError, SettingsError
from accel.launchers.locks import claim_if_unused, mark_in_use

FORMAT = 2  # Raise this whenever the same files would give a different entry.
LIMIT_VARIABLE = "ACCEL_CACHE_GB"
DEFAULT_LIMIT_GB = 50
_CACHE_DIGEST_ABOVE_BYTES = 64 * 2**20
_WINDOW_BYTES = 2**24
_INDEX = "entry.json"

# The JSON that an entry's builder returned.
Metadata = dict[str, Any]
# An entry's files by name, mapped into memory, and its metadata.
Entry = tuple[dict[str, mmap.mmap | bytes], Metadata]


def cache_folder() -> Path:
    if chosen := os.environ.get("ACCEL_CACHE"):
        return Path(chosen).expanduser() / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel" / "data"


def cached(paths: list[Path], recipe: Sequence[object], build: Callable[[Path], Metadata]) -> Entry:
    """The entry for these files' content and this recipe. If it is missing, `build` fills a folder for it."""
    before = [_state(path) for path in paths]

    def build_from_unchanged(folder: Path) -> Metadata:
        metadata = build(folder)
        for path, state in zip(paths, before, strict=True):
            if _state(path) != state:
                raise DataError(
                    f"{path} changed while it was read. Wait until it is written, then try again."
                )
        return metadata

    return _entry([recipe, [content_digest(path) for path in paths]], build_from_unchanged)


def content_digest(path: Path) -> str:
    state = _state(path)
    if state[0] <= _CACHE_DIGEST_ABOVE_BYTES:
        return _hash(path)
    # Hashing a large entry must not fill the page cache. A corpus may, because it is read again next.
    drop_pages = hasattr(os, "posix_fadvise") and cache_folder() in path.parents
    # Cache the digest too, so that every rank does not hash a large file at every start.
    key = ["digest", os.path.realpath(path), state]
    return _entry(key, lambda _: {"sha256": _hash(path, drop_pages)})[1]["sha256"]


def progress_bar(action: str, total_bytes: int) -> "tqdm[NoReturn]":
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


def _entry(key: Sequence[object], build: Callable[[Path], Metadata]) -> Entry:
    folder = cache_folder() / hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:32]
    limit = _limit_bytes()
    if entry := _open_if_intact(folder):
        return entry
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if entry := _open_if_intact(folder):
                return entry
            entry = _build_atomically(folder, build)
            if entry[0]:
                _evict(limit, folder)
            return entry
    except OSError as error:
        raise DataError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set ACCEL_CACHE to a writable folder with room."
        ) from None


def _build_atomically(folder: Path, build: Callable[[Path], Metadata]) -> Entry:
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        metadata = build(partial)
        names = os.listdir(partial)
        for name in names:
            with open(partial / name, "rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    digests = {name: content_digest(folder / name) for name in names}
    (folder / _INDEX).write_text(json.dumps({"digests": digests, "facts": metadata}))
    return {name: _map(folder / name) for name in names}, metadata


def _open_if_intact(folder: Path) -> Entry | None:
    with suppress(OSError, ValueError, KeyError, TypeError, DataError):
        index = json.loads((folder / _INDEX).read_bytes())
        files = {name: _map(folder / name) for name in index["digests"]}
        if all(content_digest(folder / name) == digest for name, digest in index["digests"].items()):
            with suppress(OSError):  # A cache may be read-only.
                os.utime(folder)
            return files, index["facts"]
    return None


def _map(path: Path) -> mmap.mmap | bytes:
    """Memory-map a file. The map keeps it open, and so keeps the lock that prevents its eviction."""
    with open(path, "rb") as file:
        mark_in_use(file)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def _limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise SettingsError(f"{LIMIT_VARIABLE} is a number of gigabytes, such as 50, not {text[:40]!r}.")


def _evict(limit: float, spared: Path) -> None:
    """Remove the entries that were used longest ago, until the rest fit or all of them are in use."""
    entries = []
    for folder in spared.parent.iterdir():
        with suppress(OSError):
            if re.fullmatch(r"[0-9a-f]{32}(\.partial)?", folder.name):
                entries.append(
                    (folder.stat().st_mtime_ns, sum(f.stat().st_size for f in folder.iterdir()), folder)
                )
    total = sum(size for _, size, _ in entries)
    for _, size, folder in sorted(entries):
        if total > limit and folder.stem != spared.name:
            with suppress(OSError, Timeout), ExitStack() as held:
                held.enter_context(FileLock(folder.with_suffix(".lock"), timeout=0))
                if all(claim_if_unused(held.enter_context(open(path, "rb+"))) for path in folder.iterdir()):
                    shutil.rmtree(folder)
                    total -= size


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(path: Path, drop_pages: bool = False) -> str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
                if drop_pages and file.tell() % _WINDOW_BYTES == 0:
                    os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return digest.hexdigest()
