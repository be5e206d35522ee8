"""Parquet and Arrow files, a few rows at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

from accel.errors import DataError, import_extra
from accel.launchers.data.formats import columnar_format
from accel.textfiles import TextFile

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema

_BATCH_BYTES = 2**20
_BATCH_ROWS = 1024


def read_rows(
    file: TextFile, choose: Callable[[list[str]], list[str]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number, from 1. Only the columns that `choose` picks are read."""
    path, kind = file.path, columnar_format(file.path)
    arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
    try:
        with open(path, "rb") as source:
            schema, read = _parquet(source) if kind == "parquet" else _arrow(arrow, source, kind)
            wanted, number = list(dict.fromkeys(choose(schema.names))), 0
            classes = _class_names(schema, wanted)
            for batch in read(wanted):
                file.bytes_read = source.tell()
                for start in range(0, len(batch), _BATCH_ROWS):
                    for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                        for column, names in classes.items():
                            row[column] = names.get(row[column])
                        number += 1
                        yield number, row
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(f"{path} is a damaged {kind} file ({cause}). Copy or write it again.") from None


def _parquet(source: BinaryIO) -> tuple[Schema, Callable[[list[str]], Iterator[RecordBatch]]]:
    from pyarrow.parquet import ParquetFile

    # A small buffer and no read-ahead keep memory bounded, however large a row group is.
    parquet = ParquetFile(source, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)

    def read(columns: list[str]) -> Iterator[RecordBatch]:
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
            yield from parquet.iter_batches(rows, [index], columns, use_threads=False)

    return parquet.schema_arrow, read


def _arrow(
    arrow: ModuleType, source: BinaryIO, kind: str | None
) -> tuple[Schema, Callable[[list[str]], Iterator[RecordBatch]]]:
    if kind == "arrow":
        reader = arrow.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = arrow.ipc.open_stream(source)

    def read(columns: list[str]) -> Iterator[RecordBatch]:
        for batch in batches:
            chosen = batch.select(columns)
            chosen.validate(full=True)  # Arrow has no checksums, and trusts the offsets that it reads.
            yield chosen

    return reader.schema, read


def _class_names(schema: Schema, columns: list[str]) -> dict[str, dict[int, str]]:
    """Hugging Face's datasets stores classes as numbers, -1 for none, and their names in the schema."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(feature["names"]))
            for column, feature in features.items()
            if column in columns and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
