"""Which files hold the training, validation and test parts."""

import os
import re
from pathlib import Path

from accel.errors import DataError
from accel.launchers.data.formats import is_table, is_token_file
from accel.launchers.data.sources import describe, find_files
from accel.plan.settings import Settings

PARTS = ("train", "valid", "test")
Files = dict[str, list[Path]]  # by part
# For each file, the part that its name gives, if any, and the other words of the name.
_Names = dict[Path, tuple[str | None, str]]

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval", "evaluation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# A project's train.py and test.py are not its data's parts.
_PROGRAMS = (".py", ".ipynb", ".sh", ".js", ".ts", ".c", ".cpp", ".go", ".rs", ".java", ".md", ".rst")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)


def find_parts(settings: Settings) -> tuple[Files, list[str]]:
    """Each part's files, and notes. A part without files is cut from the training files, if at all."""
    found = find_files(settings.data, "--data", settings.out)
    given = {
        part: find_files(patterns, f"--{part}-data", settings.out)
        for part, patterns in (("valid", settings.valid_data), ("test", settings.test_data))
        if patterns
    }
    names = _read_names(found)
    named = _by_name(names)
    if named and settings.file_splits:
        files = named
    else:
        readmes = _readmes_and_licences(found, settings) if settings.file_splits else []
        files = {"train": [path for path in found if path not in readmes], "valid": [], "test": []}
    taken = {os.path.realpath(path) for paths in given.values() for path in paths}
    files = {
        part: given.get(part) or [path for path in paths if os.path.realpath(path) not in taken]
        for part, paths in files.items()
    }
    if not files["train"]:
        raise DataError(
            "Every file of --data is also held out. Give other files to --valid-data or --test-data."
        )
    notes = []
    if not settings.file_splits:
        if named:
            held_out = describe(named["valid"] + named["test"])
            notes.append(f"Under --no-file-splits, {held_out} is joined with the rest and may be trained on.")
        return files, notes
    if named:
        listed = "; ".join(f"{part} is {describe(paths)}" for part, paths in files.items() if paths)
        notes.append(f"The files are parts: {listed}. --no-file-splits would join them.")
    used = {os.path.realpath(path) for paths in files.values() for path in paths}
    if unused := [path for path in found if os.path.realpath(path) not in used]:
        notes.append(
            f"Left out, as belonging to no part: {describe(unused)}. To choose for yourself, add "
            "--no-file-splits, and name the held-out files with --valid-data and --test-data."
        )
    doubtful = [path for path in files["train"] if names[path][0] in PARTS[1:]]
    if doubtful and len(found) > 1:
        notes.append(
            f"{describe(doubtful)} is trained on. If it is meant to be held out, name it with --valid-data "
            "or --test-data."
        )
    return files, notes


def _readmes_and_licences(paths: list[Path], settings: Settings) -> list[Path]:
    """The README and licence of a downloaded data set, unless they were asked for or lie among other text."""
    asked = {Path(os.path.expanduser(pattern)) for pattern in settings.data}
    readmes = [path for path in paths if _README_OR_LICENCE.fullmatch(path.name) and path not in asked]
    others = [path for path in paths if path not in readmes]
    if (
        readmes
        and others
        and all(is_token_file(path) or is_table(path, settings.text_column) for path in others)
    ):
        return readmes
    return []


def _by_name(names: _Names) -> Files | None:
    """The parts, if the names set some files apart from the training data."""
    paths = list(names)
    files = {part: [path for path in paths if names[path][0] == part] for part in PARTS}
    held_out = {names[path][1] for path in files["valid"] + files["test"]}
    trained = {names[path][1] for path in files["train"]}
    # mnli_train and mnli_dev_matched belong together; train_robbery and test_pilot are two books.
    if any(set(own.split()) <= set(other.split()) for own in trained for other in held_out):
        return files
    files = {part: [path for path in files[part] if _read_word(path.name) == (part, "")] for part in PARTS}
    apart = {*files["valid"], *files["test"]}
    files["train"] = [path for path in paths if path not in apart]
    return files if apart and files["train"] else None


def _read_names(paths: list[Path]) -> _Names:
    """Names are read from below the files' common folder, whose own name cannot tell them apart."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    return {path: _read_name(Path(os.path.relpath(path, root))) for path in paths}


def _read_name(path: Path) -> tuple[str | None, str]:
    """A file's part, and the rest of the name that gives it. test/train_robbery.txt is a test file."""
    if path.suffix.lower() in _PROGRAMS:
        return None, ""
    found = [reading for name in reversed(path.parts) if (reading := _read_word(name))[0]]
    return min(found, key=lambda reading: bool(reading[1]), default=(None, ""))


def _read_word(name: str) -> tuple[str | None, str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\d+-of-\d+.*", "", name)).lower()
    words = re.findall(r"[^\W\d_]+", name)
    parts = {_WORDS[word] for word in words if word in _WORDS}
    if len(parts) != 1:
        return None, ""
    # What follows the part's word after a dot is a suffix, as in train.jsonl.gz.
    stem = re.sub(rf"({'|'.join(_WORDS)})(\b[^.]*|[_\d][^.]*)\..*", r"\1\2", name)
    return parts.pop(), " ".join(word for word in re.findall(r"[^\W\d_]+", stem) if word not in _WORDS)
