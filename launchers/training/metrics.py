"""metrics.jsonl: one valid line for each step, whatever crashes came between."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accel.launchers.training.folder import write_whole, writing

Row = dict[str, Any]


def valid_json(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN and no infinity, so they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def rewind(path: Path, step: int) -> bool:
    """Drop the lines after `step`, and any that a crash cut short. Return whether `step` has its line."""
    lines: dict[int, str] = {}
    with writing(path):
        text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    for line in text.splitlines():
        try:
            if 1 <= (number := json.loads(line)["step"]) <= step:
                lines[number] = line + "\n"
        except (ValueError, KeyError, TypeError):
            continue
    write_whole(path, "".join(lines.values()))
    return step in lines


def append(path: Path, rows: list[Row], durable: bool = False) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(valid_json(row)) + "\n" for row in rows)
        if durable:
            file.flush()
            os.fsync(file.fileno())
