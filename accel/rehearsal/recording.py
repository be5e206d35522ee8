"""A run's trace in a file: JSON Lines, a header and then one value a line. It holds no code and no data."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from accel.errors import DataError
from accel.rehearsal.markup import short_path
from accel.rehearsal.trace import KINDS, PRECISIONS, PROJECTIONS, Value

FORMAT, VERSION = "accel-recording", 1
_MAX_FILE_BYTES = 2**29


@dataclass(frozen=True)
class Recording:
    backend: str
    hardware: str
    steps: int
    nproc: int | None
    # Each process's values, by its journal's name.
    traces: Mapping[str, list[Value]]


def write(path: Path, recording: Recording) -> None:
    header = {"format": FORMAT, "version": VERSION, **vars(recording)}
    traces = {name: _without_data(values) for name, values in header.pop("traces").items()}
    rows = [{"process": name, **asdict(value)} for name, values in traces.items() for value in values]
    draft = path.with_name(f".{path.name}.partial")
    try:
        lines = (
            json.dumps(row, separators=(",", ":")) + "\n" for row in [header | {"values": len(rows)}, *rows]
        )
        draft.write_text("".join(lines), "ascii")
        os.replace(draft, path)
    except OSError as error:
        raise DataError(f"Cannot write the recording {path}: {error.strerror}.") from None


def _without_data(values: list[Value]) -> list[Value]:
    """Leave out results that depend on no weight, because they may be the training data itself."""
    kept: list[Value] = []
    # For each old number, the new one of the first value kept from there on.
    numbers, is_kept = [], [value.kind != "call" or value.trained for value in values]
    for value, keep in zip(values, is_kept, strict=True):
        numbers.append(len(kept))
        if keep:
            inputs = [numbers[number] for number in value.inputs if is_kept[number]]
            file = value.file and short_path(value.file)
            kept.append(replace(value, inputs=inputs, first_inside=numbers[value.first_inside], file=file))
    return kept


def is_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(200).replace(b"\0", b"")


def read(path: Path) -> Recording:
    try:
        if not path.is_file():
            raise DataError(
                f"There is no recording {path}. Make one with `accel rehearse --record {path} …`."
            )
        if not is_recording(path):
            raise DataError(f"{path} is no recording. Make one with `accel rehearse --record FILE …`.")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise DataError(
                f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB. Record fewer steps or ranks."
            )
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the recording {path}: {error.strerror}.") from None
    try:
        text = content.decode(json.detect_encoding(content))
        header, *rows = (json.loads(line) for line in text.splitlines() if line.strip())
        if header["version"] != VERSION:
            raise DataError(f"{path} is a recording of a later format. Upgrade accel, or record it again.")
        if header["values"] != len(rows):
            raise ValueError(f"{len(rows)} of its {header['values']} values are there")
        traces: dict[str, list[Value]] = {}
        for row in rows:
            trace = traces.setdefault(str(row.pop("process")), [])
            trace.append(_checked(Value.from_json(row), len(trace)))
        steps, nproc = int(header["steps"]), header["nproc"] and int(header["nproc"])
        return Recording(str(header["backend"]), str(header["hardware"]), steps, nproc, traces)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"The recording {path} is damaged ({str(error)[:100]}). Copy or record it again."
        ) from None


def _checked(value: Value, number: int) -> Value:
    summary = value.summary
    integers = [value.step, value.depth, value.first_inside, value.line or 0, summary.extreme]
    is_valid = (
        value.kind in KINDS
        and value.precision in PRECISIONS
        and all(isinstance(text, str) for text in (value.identity, value.name, value.file or ""))
        and all(isinstance(each, int) for each in (*integers, *summary.shape, *value.inputs))
        and all(0 <= each < number for each in value.inputs)
        and len(summary.projections) == PROJECTIONS
        and all(map(math.isfinite, (summary.norm, summary.noise, *summary.projections)))
    )
    if not is_valid:
        raise ValueError(f"value {number + 1} is malformed")
    return value
