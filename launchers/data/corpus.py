"""Tokenising, once and in a stream: text into one run of tokens, labelled tables into rows."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from accel.errors import DataError
from accel.launchers.data.cache import Metadata, cached, progress_bar
from accel.launchers.data.formats import column_names, is_table
from accel.launchers.data.labels import LabelColumn
from accel.launchers.data.tables import place_in, read_table
from accel.launchers.data.token_files import Tokens
from accel.launchers.data.tokenizer import Tokenizer, code_points
from accel.textfiles import TextFile

NO_LABEL = ("", "NaN", "#N/A")
_BATCH = 2**18  # characters of table rows tokenised at once
T = TypeVar("T")

_WRITE_BACK_BYTES = 2**24


@dataclass(frozen=True)
class Tokenised:
    tokens: Tokens
    digest: str  # of the decoded content, so saving a file another way does not change it
    notes: list[str]
    bounds: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))  # of the rows, in `tokens`
    labels: list[LabelColumn] = field(default_factory=list)


class Pass:
    """One pass over some files, with a progress bar, a digest of their text and a count of empty rows."""

    def __init__(self, action: str, paths: list[Path]) -> None:
        self.files = [TextFile(path) for path in paths]
        self.digest = hashlib.sha256()
        self.empty_rows = 0
        self.bar = progress_bar(action, sum(path.stat().st_size for path in paths))

    def watch(self, file: TextFile, items: Iterable[T]) -> Iterator[T]:
        shown = 0
        for item in items:
            if file.bytes_read > shown:
                self.bar.update(file.bytes_read - shown)
                shown = file.bytes_read
            yield item

    def chunks(self, file: TextFile) -> Iterator[str]:
        for chunk in self.watch(file, file.chunks()):
            self.digest.update(chunk.encode())
            yield chunk

    def rows(self, file: TextFile, columns: list[str]) -> Iterator[list[tuple[int, list[str]]]]:
        """Batches of a table's records, without those that have no text."""
        batch, size = [], 0
        for line, cells in self.watch(file, read_table(file, columns)):
            if not cells[0].strip():
                self.empty_rows += 1
                continue
            if len(columns) > 1:
                cells = [cell.strip() for cell in cells]
                if cells[1] in NO_LABEL:
                    raise DataError(
                        f"{place_in(file.path)} {line}: {columns[1]!r} is {cells[1] or 'empty'}, so the "
                        "label is missing. Label the row or remove it."
                    )
            self.digest.update(cells[0].encode() + b"\0")
            batch.append((line, cells))
            size += len(cells[0])
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def metadata(self) -> Metadata:
        guessed = [index for index, file in enumerate(self.files) if file.encoding == "windows-1252"]
        return {"digest": self.digest.hexdigest(), "guessed": guessed, "empty_rows": self.empty_rows}


def notes_on(paths: list[Path], metadata: Metadata) -> list[str]:
    notes = [
        f"{paths[index]} is not UTF-8, and was read as Windows-1252." for index in metadata["guessed"][:5]
    ]
    if metadata["empty_rows"]:
        notes.append(f"Rows left out because they have no text: {metadata['empty_rows']:,}.")
    return notes


def alphabet(texts: list[Path], tables: list[Path], text_column: str) -> str:
    """Every character of these text files and of these tables' text column, in order of code point."""

    def build(_: Path) -> Metadata:
        reading, seen = Pass("reading", texts + tables), np.zeros(sys.maxunicode + 1, bool)
        seen[ord("\n")] = bool(tables)  # it separates rows
        with reading.bar:
            for index, file in enumerate(reading.files):
                rows = (
                    "".join(cells[0] for _, cells in batch) for batch in reading.rows(file, [text_column])
                )
                for chunk in reading.watch(file, file.chunks()) if index < len(texts) else rows:
                    # For speed, first drop the ASCII characters already seen. In UTF-8 each is one byte.
                    rest = chunk.encode().translate(None, bytes(np.flatnonzero(seen[:128]).tolist()))
                    seen[code_points(rest.decode())] = True
        return {"alphabet": "".join(map(chr, np.flatnonzero(seen)))}

    return cached(texts + tables, ["alphabet", len(texts), text_column], build)[1]["alphabet"]


def tokenise_text(paths: list[Path], tokenizer: Tokenizer, text_column: str) -> Tokenised:
    def build(folder: Path) -> Metadata:
        reading = Pass("tokenising", paths)
        with reading.bar, open(folder / "tokens.bin", "wb") as out:
            for file in reading.files:
                for ids in _with_file_in_errors(
                    file, _documents(reading, file, tokenizer, text_column, out.tell() > 0)
                ):
                    append_ids(out, ids.astype(tokenizer.dtype, copy=False))
        return reading.metadata()

    tables = [is_table(path, text_column) for path in paths]
    recipe = ["text", tokenizer.fingerprint(), [table and text_column for table in tables]]
    files, metadata = cached(paths, recipe, build)
    notes = [
        f"{path} looks like a table, but has no column {text_column!r}, so it is read as running text. "
        "Name the column with --text-column."
        for path, table in zip(paths, tables, strict=True)
        if not table and column_names(path)
    ]
    tokens = Tokens.join(np.frombuffer(files["tokens.bin"], tokenizer.dtype))
    return Tokenised(tokens, metadata["digest"], notes_on(paths, metadata) + notes[:5])


def append_ids(out: BinaryIO, ids: np.ndarray) -> None:
    """Written tokens go to the disk as they come, so that a large corpus does not fill the page cache."""
    windows = out.tell() // _WRITE_BACK_BYTES
    out.write(ids.data)
    if out.tell() // _WRITE_BACK_BYTES > windows and hasattr(os, "posix_fadvise"):
        # This starts writing the newest pages, and frees those that are already written.
        os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _documents(
    reading: Pass, file: TextFile, tokenizer: Tokenizer, text_column: str, follows: bool
) -> Iterator[np.ndarray]:
    """A file's ids. The end-of-text token goes between documents; without one, a newline between rows."""
    between = [] if tokenizer.eos_id is None else [tokenizer.eos_id, *tokenizer.opening]
    if not is_table(file.path, text_column):
        yield np.array(between if follows else [], np.int64)
        yield from tokenizer.encode_chunks(reading.chunks(file))
        return
    separator = np.array(between or tokenizer.encode("\n"), tokenizer.dtype)
    for batch in reading.rows(file, [text_column]):
        documents = tokenizer.encode_batch([cells[0] for _, cells in batch])
        ids = np.concatenate([piece for document in documents for piece in (separator, document)])
        yield ids if follows else ids[len(separator) :]
        follows = True


def tokenise_rows(paths: list[Path], tokenizer: Tokenizer, text_column: str, label_column: str) -> Tokenised:
    def build(folder: Path) -> Metadata:
        reading, lengths = Pass("tokenising", paths), [0]
        columns: list[dict[str, list[Any]]] = []

        def encoded(file: TextFile) -> Iterator[list[np.ndarray]]:
            for batch in reading.rows(file, [text_column, label_column]):
                columns[-1]["values"] += [cells[1] for _, cells in batch]
                columns[-1]["lines"] += [line for line, _ in batch]
                yield tokenizer.encode_batch([cells[0] for _, cells in batch])

        with reading.bar, open(folder / "tokens.bin", "wb") as out:
            for file in reading.files:
                columns.append({"values": [], "lines": []})
                for rows in _with_file_in_errors(file, encoded(file)):
                    lengths += map(len, rows)
                    append_ids(out, np.concatenate(rows).astype(tokenizer.dtype))
        np.cumsum(lengths, dtype="<i8").tofile(folder / "bounds.bin")
        return {**reading.metadata(), "columns": columns}

    files, metadata = cached(paths, ["rows", tokenizer.fingerprint(), text_column, label_column], build)
    return Tokenised(
        Tokens.join(np.frombuffer(files["tokens.bin"], tokenizer.dtype)),
        metadata["digest"],
        notes_on(paths, metadata),
        np.frombuffer(files["bounds.bin"], "<i8"),
        [LabelColumn(path, **column) for path, column in zip(paths, metadata["columns"], strict=True)],
    )


def _with_file_in_errors(file: TextFile, items: Iterator[T]) -> Iterator[T]:
    """A tokenizer does not know which file it is reading, so its errors get the name here."""
    try:
        yield from items
    except DataError as error:
        raise error if str(file.path) in str(error) else DataError(f"{file.path}: {error}") from None
