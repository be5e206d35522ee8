"""A table's label column, as class names or as numbers."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from accel.errors import DataError
from accel.launchers.data.tables import place_in

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be a thousand or about one
_FP32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class LabelColumn:
    path: Path
    values: Sequence[str]
    lines: Sequence[int]

    def holds_scores(self) -> bool:
        """Whether these are measurements rather than class numbers: mostly numeric, and not all whole."""
        readings = [_read_number(value, ".") or _read_number(value, ",") for value in self.values]
        numbers = [float(reading) for reading in readings if reading]
        return len(numbers) * 2 > len(readings) and not all(number.is_integer() for number in numbers)

    def scores(self) -> np.ndarray:
        point = self._decimal_mark()
        scores = np.empty(len(self.values), np.float32)
        for row, value in enumerate(self.values):
            number = _read_number(value, point)
            if number is None or abs(float(number)) > _FP32_MAX:
                raise self._error(
                    row,
                    "is not a finite number written like the others. "
                    "Correct it, or use --task classify for names",
                )
            scores[row] = float(number)
        return scores

    def _decimal_mark(self) -> str:
        """The first value that reads only one way decides for its file."""
        for value in self.values:
            with_point, with_comma = _read_number(value, "."), _read_number(value, ",")
            if bool(with_point) != bool(with_comma):
                return "." if with_point else ","
        for row, value in enumerate(self.values):
            if "," in value and _AMBIGUOUS_NUMBER.fullmatch(value):
                raise self._error(row, "may have a decimal comma or a thousands comma. Write 1234 or 1.234")
        return "."

    def _error(self, row: int, cause: str) -> DataError:
        return DataError(
            f"{place_in(self.path)} {self.lines[row]}: the label {self.values[row][:40]!r} {cause}."
        )


def class_ids(columns: Sequence[LabelColumn]) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
    """Sorted class names, each row's class, and a note for each class that is spelled in several ways."""
    values = [value for column in columns for value in column.values]
    spellings: dict[Decimal | str, list[str]] = {}
    for value in dict.fromkeys(values):
        plain = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
        key = Decimal(plain) if _NUMBER.fullmatch(plain) else re.sub(r"(?<=\w)\.$", "", plain)
        spellings.setdefault(key, []).append(value)
    keys = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    ids = {value: place for place, key in enumerate(keys) for value in spellings[key]}
    names = tuple(re.sub(r"^([+-]?\d+)\.0*$", r"\1", spellings[key][0]) for key in keys)
    notes = [
        f"The labels {', '.join(map(repr, same))} count as one class."
        for same in spellings.values()
        if len(same) > 1
    ]
    return names, np.array([ids[value] for value in values], np.int64), notes


def _read_number(value: str, point: str) -> str | None:
    """`value` as Python writes numbers, if it is one with this decimal mark."""
    value = unicodedata.normalize("NFKC", value).replace("\u2212", "-")
    thousands = "[ '’" + ("," if point == "." else ".") + "]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{point}]\d*)?", value):
        value = re.sub(thousands, "", value)
    if point == ",":
        value = value.translate(str.maketrans(",.", ".,"))
    return value if _NUMBER.fullmatch(value) else None
