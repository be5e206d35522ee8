"""Which files `--data` means, and in which order."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from accel.errors import DataError, suggest

_SYSTEM_FILES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
# What describes data, beside it: Hugging Face's datasets, Spark, and nanoGPT's pickle, which is never opened.
_METADATA_FILES = (
    *("dataset_dict.json", "dataset_info.json", "dataset_infos.json"),
    *("_success", "_metadata", "_common_metadata", "meta.pkl"),
)


def find_files(patterns: Iterable[str], flag: str = "--data", out: str | None = None) -> list[Path]:
    """Arguments keep their order; within a folder or a glob, part2 comes before part10.

    Nothing is taken from the run folder `out`, unless an argument names a file in it.
    """
    files: dict[str, Path] = {}
    out = out and os.path.realpath(os.path.expanduser(out))
    for pattern in patterns:
        if os.path.realpath(os.path.expanduser(pattern)) == out:  # The shell has expanded `data/*`.
            continue
        for path in _expand(pattern, flag, out):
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


def anchored(pattern: str) -> str:
    """The same files from any working folder, even where this one's name has a glob's characters."""
    name = os.path.expanduser(pattern)
    if os.path.exists(name) or os.path.exists(name + ".idx"):
        return os.path.abspath(name)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), name))


def describe(paths: list[Path]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def _expand(pattern: str, flag: str, out: str | None) -> list[Path]:
    name = os.path.expanduser(pattern)
    if os.path.exists(name) and not os.path.isdir(name):
        return [Path(name)]
    if os.path.isdir(name):
        matches = [name]
    elif os.path.exists(name + ".idx"):  # Megatron names the pair by its prefix
        return [Path(name + ".idx")]
    else:
        matches = glob.glob(name, recursive=True) or _in_literal_folder(name)
    if not matches:
        folder, base = os.path.split(name)
        near = glob.glob(os.path.join(glob.escape(folder), "*"))
        hint = suggest(base, map(os.path.basename, near))
        raise DataError(f"{flag} {pattern!r} matches no file.{hint or ' Check the path.'}")
    found = _data_among([path for match in matches for path in _files_under(match)], name, out)
    if not found:
        raise DataError(f"{flag} {pattern!r} is a folder with no files in it. Check the path.")
    return sorted(found, key=_natural_order)


def _in_literal_folder(pattern: str) -> list[str]:
    """In `w [v2]/*.txt` the brackets are part of a folder's name."""
    folder = next((folder for folder in Path(pattern).parents if os.path.isdir(folder)), Path())
    return glob.glob(
        os.path.join(glob.escape(str(folder)), Path(pattern).relative_to(folder)), recursive=True
    )


def _files_under(name: str) -> Iterator[Path]:
    if not os.path.isdir(name):
        yield Path(name)
        return
    seen = set()
    for folder, folders, files in os.walk(name, onerror=_refuse_folder, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (folder != name and "run.json" in files):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_wanted, folders))
        yield from (Path(folder, file) for file in files if _wanted(file))


def _data_among(paths: list[Path], pattern: str, out: str | None) -> list[Path]:
    """Without the files that describe data, and those of runs: a run kept beside its data must resume."""
    named = {Path(pattern), *Path(pattern).parents}

    @cache
    def in_a_run(folder: Path) -> bool:
        if folder in named or folder == folder.parent:
            return False
        return os.path.realpath(folder) == out or (folder / "run.json").is_file() or in_a_run(folder.parent)

    shards = cache(_saved_shards)
    for folder in {path.parent for path in paths}:
        if lost := sorted(name for name in shards(folder) or () if not (folder / name).is_file()):
            raise DataError(f"{folder} lacks {lost[0]}, which its state.json lists. Copy the folder again.")
    return [
        path
        for path in paths
        if path.name.lower() not in _METADATA_FILES
        and not in_a_run(path.parent)
        and ((listed := shards(path.parent)) is None or path.name in listed)
    ]


def _saved_shards(folder: Path) -> set[str] | None:
    """The data files, if `Dataset.save_to_disk` wrote the folder. `map` and `filter` add caches to it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (folder / "dataset_info.json").is_file():
            return {
                file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]
            }
    return None


def _wanted(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES


def _refuse_folder(error: OSError) -> None:
    raise DataError(f"Cannot read the folder {error.filename}: {error.strerror}. Check its permissions.")


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", path.as_posix())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)
