"""JSON Lines, CSV, TSV, Parquet and Arrow, as programs and spreadsheets write them, one record at a time."""

import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from accel.errors import DataError, suggest
from accel.launchers.data.columnar import read_rows
from accel.launchers.data.formats import JSON_SUFFIXES, columnar_format, plain_name, suffix
from accel.textfiles import MAX_LINE, TextFile

HEADER_WITHIN = 50  # lines
_SEPARATORS = ",\t;|"
_FLAGS = ("--text-column", "--label-column")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")

Record = tuple[int, list[str]]  # the line it starts on, and the wanted cells


class NoColumnError(DataError):
    """A table lacks a column that was asked for."""


def read_table(file: TextFile, columns: Sequence[str]) -> Iterator[Record]:
    """`columns` is the text column, then the label column if wanted. An empty or null cell gives ""."""
    if columnar_format(file.path):
        rows = read_rows(file, lambda names: [names[at] for at in _locate(str(file.path), names, columns)])
        return _object_records(file, rows, columns)
    if items := _json_items(file):
        return _object_records(file, items, columns)
    return _separated_records(file, _find_header(file, columns))


def read_records(
    file: TextFile, layouts: Sequence[Sequence[str]], optional: Sequence[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Records whose cells may be lists, with at least the columns of these layouts that the file has."""
    known = {plain_name(name) for names in (*layouts, optional) for name in names}
    if columnar_format(file.path):
        yield from read_rows(
            file, lambda names: [name for name in names if plain_name(name) in known] or names
        )
        return
    if items := _json_items(file):
        for line, item in items:
            if not isinstance(item, dict):
                raise DataError(f"{file.path}, line {line}: not a JSON object. Write each record in {{ }}.")
            yield line, item
        return
    headers = []
    for columns in layouts:
        with suppress(NoColumnError):
            headers.append(_find_header(file, columns))
    if not headers:
        wanted = "; ".join(" and ".join(columns) for columns in layouts)
        raise NoColumnError(f"{file.path} is not JSON, and has no header with any of: {wanted}. Add one.")
    # Further down, a cell that reads "conversation" is data.
    header = min(headers, key=lambda header: header.line)
    places = [place for place, name in enumerate(header.names) if plain_name(name) in known]
    for line, cells in _separated_records(file, replace(header, places=places)):
        yield line, {header.names[place]: cell for place, cell in zip(places, cells, strict=True)}


def place_in(path: Path) -> str:
    """What goes before a record's number in a message."""
    return f"{path}, {'row' if columnar_format(path) else 'line'}"


def _json_items(file: TextFile) -> Iterator[tuple[int, object]] | None:
    start = next(file.chunks(), "").lstrip()
    if re.match(r"\[\s*\{", start):
        return _array_items(file)
    is_json = start.startswith("{") or suffix(file.path) in JSON_SUFFIXES or not start
    return _line_items(file) if is_json else None


def _find(column: str, names: Sequence[str]) -> list[int]:
    """Where a column is: spelled exactly if possible, else ignoring case, spaces and punctuation."""
    exact = [place for place, name in enumerate(names) if name == column]
    return exact or [place for place, name in enumerate(names) if plain_name(name) == plain_name(column)]


def _locate(where: str, names: Sequence[str], columns: Sequence[str]) -> list[int]:
    places = []
    for column, flag in zip(columns, _FLAGS, strict=False):
        found = _find(column, names)
        if not found:
            shown = ", ".join(repr(name[:30]) for name in names[:12])
            is_chat = {"messages", "conversations", "instruction", "completion"} & {*map(plain_name, names)}
            fix = f"{flag}, or add --task chat" if is_chat else flag
            raise NoColumnError(
                f"{where}: no column is called {column!r}; there are {shown or 'none'}. "
                f"Name the right one with {fix}.{suggest(column, names)}"
            )
        if len(found) > 1:
            raise DataError(f"{where}: {len(found)} columns are called {column!r}. Rename all but one.")
        places += found
    return places


def _line_items(file: TextFile) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(file.lines(), 1):
        # Files joined with cat keep their byte-order marks.
        if line := line.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield number, json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise _bad_json(file, number, error) from None


def _array_items(file: TextFile) -> Iterator[tuple[int, object]]:
    """One item at a time: an array is often one line of hundreds of megabytes."""
    chunks, decoder = file.chunks(), json.JSONDecoder(strict=False)
    text = next(chunks)
    end, counted, number = text.index("[") + 1, 0, 1
    while True:
        start = _BETWEEN_ITEMS.match(text, end).end()  # type: ignore[union-attr]
        lines, counted = text.count("\n", counted, start), start
        number += lines
        try:
            item, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            rest, more = text[start:], next(chunks, "")
            if more and len(rest) <= MAX_LINE:  # The item may only be cut off.
                text, end, counted = rest + more, 0, 0
                continue
            if rest.rstrip() == "]":
                return
            stop = min(getattr(error, "pos", start), len(text.rstrip()))
            # Where the file just ends, the last line that holds anything is at fault.
            line = number + text.count("\n", start, stop) if rest else number - lines
            raise _bad_json(file, line, error) from None
        yield number, item


def _bad_json(file: TextFile, line: int, error: Exception) -> DataError:
    cause = (
        "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", "number too long")
    )
    return DataError(
        f"{file.path}, line {line}: not valid JSON ({cause}). Write one whole object on each line."
    )


def _object_records(
    file: TextFile, items: Iterator[tuple[int, object]], columns: Sequence[str]
) -> Iterator[Record]:
    before_number = place_in(file.path)
    for line, item in items:
        where = f"{before_number} {line}"
        if not isinstance(item, dict):
            raise DataError(f'{where}: not a JSON object. Write each record as {{"{columns[0]}": ...}}.')
        keys = list(item)
        places = _locate(where, keys, columns)
        try:
            cells = [cell_text(keys[place], item[keys[place]]) for place in places]
        except DataError as error:
            raise DataError(f"{where}: {error}") from None
        yield line, cells


def cell_text(key: str, value: object) -> str:
    if isinstance(value, list | dict):
        raise DataError(f"{key!r} holds a list or an object. Give one string or number.")
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for none
        return ""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise DataError(f"{key!r} holds bytes that are not UTF-8. Give text.") from None
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, int | float) else str(value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{key!r} holds {value[error.start]!r}, half of a character that was cut. Remove it."
        ) from None
    return value.replace("\r\n", "\n")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    places: list[int]


def _reader(lines: Iterator[str] | list[str], separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(_reader([line], separator), [])
    except csv.Error:
        return line.split(separator)


def _find_header(file: TextFile, columns: Sequence[str]) -> _Header:
    """The first line that names the columns. What stands above it is a title."""
    usual = "\t" if suffix(file.path) in (".tsv", ".tab") else ","
    candidates = []
    for line, text in enumerate(islice(file.lines(), HEADER_WITHIN), 1):
        for separator in dict.fromkeys(usual + _SEPARATORS):
            names = [cell.strip() for cell in _cells(text[:20_000], separator)]
            found = sum(bool(_find(column, names)) for column in columns)
            width = sum(map(bool, names))
            candidates.append(
                ((found, min(width, 2) if found < len(columns) else 0, -line, len(names)), separator, names)
            )
    (_, _, line, _), separator, names = max(candidates, key=lambda candidate: candidate[0])
    return _Header(-line, separator, names, _locate(f"{file.path}, line {-line}", names, columns))


def _separated_records(file: TextFile, header: _Header) -> Iterator[Record]:
    width = max(place for place, name in enumerate(header.names) if name) + 1
    for line, raw in _rows(file, header):
        cells = [cell.lstrip("\ufeff").strip() for cell in raw]
        if not any(cells) or cells == header.names:  # joined files repeat their header
            continue
        if (
            any(cells[len(header.names) :])
            or len(cells) <= max(header.places)
            or (width == 1 and any(cells[1:]))
        ):
            raise DataError(
                f"{file.path}, line {line}: {len(cells)} cells, but the header on line {header.line} has "
                f"{width}. Give each column one cell, and quote text that holds {header.separator!r}."
            )
        yield line, [cells[place] for place in header.places]


def _rows(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    def body() -> Iterator[str]:
        return islice(file.lines(), header.line, None)

    # Many TSV files quote nothing, so a lone " is only text. In those, every line is one whole row.
    width = len(header.names)
    if header.separator == "\t" and all(line.count("\t") == width - 1 for line in body() if line.strip()):
        for number, line in enumerate(body(), header.line + 1):
            cells = _cells(line, "\t")
            yield number, cells if len(cells) == width else line.split("\t")
        return
    reader, number = _reader((line + "\n" for line in body()), header.separator), header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file.path}, line {number}: a quoted cell does not end properly ({error}). "
            'Close the quote, and write a " inside it as "".'
        ) from None
