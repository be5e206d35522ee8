"""What a data file is, by its content as well as its name: running text, a table, or token ids."""

import csv
import json
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from accel.errors import DataError
from accel.textfiles import TextFile

JSON_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson", ".ldjson", ".json")
_COLUMNAR_SUFFIXES = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_TABLE_SUFFIXES = (*JSON_SUFFIXES, *_COLUMNAR_SUFFIXES, ".csv", ".tsv", ".tab")
# What compressing a file, or cutting it with `split`, adds to its name.
_EXTRA_SUFFIXES = re.compile(r"(\.(gz|xz|bz2|zstd?|(part)?\d+))+$")
_COLUMNAR = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow stream"}
_SAMPLE_ROWS = 5
_TITLE_LINES = 3


def suffix(path: Path) -> str:
    return Path(_EXTRA_SUFFIXES.sub("", path.name.lower())).suffix


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() == ".bin" and columnar_format(path) in (None, "arrow stream")


def columnar_format(path: Path) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        if not (head := file.read(8)):  # Probably a failed download, so let the format's reader refuse it.
            return _COLUMNAR_SUFFIXES.get(suffix(path))
        return next((name for magic, name in _COLUMNAR.items() if head.startswith(magic)), None)
    return None


def is_table(path: Path, column: str) -> bool:
    """Whether it is a table. Without a table's suffix, it counts as one only if it has `column`."""
    if is_token_file(path):
        return False
    if suffix(path) in _TABLE_SUFFIXES or columnar_format(path):
        return True
    return plain_name(column) in map(plain_name, column_names(path))


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name


def column_names(path: Path) -> tuple[str, ...]:
    """The names of the columns, if the file starts as JSON records or a regular table do."""
    status = path.stat()
    return _column_names(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=2**16)
def _column_names(path: Path, version: object) -> tuple[str, ...]:
    # Whatever is wrong with the file is reported by the reader that it goes to.
    with suppress(DataError):
        start = next(TextFile(path).chunks(), "").lstrip()
        with suppress(ValueError, RecursionError):
            if array := re.match(r"\[\s*(?=\{)", start):
                return tuple(json.JSONDecoder(strict=False).raw_decode(start, array.end())[0])
        # One record may be longer than a chunk.
        source = TextFile(path).lines() if start.startswith("{") else start.split("\n", 100)
        lines = list(islice(filter(str.strip, source), _TITLE_LINES + _SAMPLE_ROWS))
        for title in range(min(len(lines), _TITLE_LINES + 1)):
            if names := _names_at(lines[title:], least_rows=2 if title else 1):
                return names
    return ()


def _names_at(lines: list[str], least_rows: int) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError, csv.Error):
        if len(lines) >= least_rows and all(line.lstrip().startswith("{") for line in lines[:2]):
            records = [json.loads(line.strip().removesuffix(","), strict=False) for line in lines[:2]]
            return tuple(key for record in records for key in record)
        for separator in ",\t;|":
            names = [cell.strip(' "') for cell in lines[0][:20_000].split(separator)]
            if sum(map(bool, names)) > 1 and all(re.fullmatch(r"[\w.-]*", name) for name in names):
                rows = list(islice(csv.reader(lines, delimiter=separator), _SAMPLE_ROWS))
                if len(rows) > least_rows and {len(row) for row in rows} == {len(names)}:
                    return tuple(names)
    return ()
