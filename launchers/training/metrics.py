"""metrics.jsonl: one valid line for each step, whatever crashes came between."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.launchers.training.folder import write_whole, writing

Row = dict[str, Any]
# Marks the line of a step whose evaluation a signal cut short.
EVALUATION_STOPPED = "evaluation_stopped"


def valid_json(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN and no infinity, so they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def read(path: Path) -> dict[int, Row]:
    """The lines by step, without any that a crash cut short."""
    rows: dict[int, Row] = {}
    with writing(path):
        text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    for line in text.splitlines():
        with suppress(ValueError, KeyError, TypeError):
            if (row := json.loads(line))["step"] >= 1 and "loss" in row:
                rows[row["step"]] = row
    return rows


def rewind(path: Path, step: int) -> dict[int, Row]:
    """Drop the lines after `step`, and its own if its evaluation is still to do. Return the others."""
    rows = {
        number: row
        for number, row in read(path).items()
        if number < step or (number == step and EVALUATION_STOPPED not in row)
    }
    write_whole(path, "".join(json.dumps(row) + "\n" for row in rows.values()))
    return rows


def append(path: Path, rows: list[Row], durable: bool = False) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(valid_json(row)) + "\n" for row in rows)
        if durable:
            file.flush()
            os.fsync(file.fileno())
