"""Which files `--data` means, in which order, and of what kind."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from accel.errors import DataError, suggest

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab")
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")


def find_files(patterns: Iterable[str]) -> list[Path]:
    """Arguments keep their order; within a folder or a glob, part2 comes before part10."""
    files: dict[str, Path] = {}
    for pattern in patterns:
        for path in _expand(pattern):
            if path.suffix == ".idx":
                path = path.with_suffix(".bin")
            if not os.path.isfile(path):
                raise DataError(
                    f"{path} is missing or not a regular file. "
                    "Data is read more than once, so a pipe cannot do; save it to a file."
                )
            # A file named twice would put training text into the validation part.
            files.setdefault(os.path.realpath(path), path)
    if not files:
        raise DataError("There is nothing to train on. Give --data a file, a folder or a glob.")
    return list(files.values())


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return suffix(path) in _TABLE_SUFFIXES


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def describe(paths: list[Path]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def _expand(pattern: str) -> list[Path]:
    name = os.path.expanduser(pattern)
    if os.path.exists(name):
        matches = [name]
    elif os.path.exists(name + ".idx"):  # Megatron names the pair by its prefix
        matches = [name + ".idx"]
    else:
        matches = glob.glob(name, recursive=True)
    if not matches:
        folder, base = os.path.split(name)
        near = glob.glob(os.path.join(glob.escape(folder), "*"))
        hint = suggest(base, map(os.path.basename, near))
        raise DataError(f"--data {pattern!r} matches no file.{hint or ' Check the path.'}")
    found = sorted((path for match in matches for path in _files_under(match)), key=_natural_order)
    if not found:
        raise DataError(f"--data {pattern!r} is a folder with no files in it. Check the path.")
    return found


def _files_under(name: str) -> Iterator[Path]:
    if not os.path.isdir(name):
        yield Path(name)
        return
    seen = set()
    for folder, folders, files in os.walk(name, onerror=_refuse_folder, followlinks=True):
        real = os.path.realpath(folder)
        # A run kept beside its data must not become data when it resumes.
        is_run = folder != name and "run.json" in files
        if real in seen or is_run:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_wanted, folders))
        yield from (Path(folder, file) for file in files if _wanted(file))


def _wanted(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _LITTER


def _refuse_folder(error: OSError) -> None:
    raise DataError(f"Cannot read the folder {error.filename}: {error.strerror}. Check its permissions.")


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", path.as_posix())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)
