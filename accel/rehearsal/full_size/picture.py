"""Memory over a step, in characters. Each column is a stack of the letters of what holds the memory."""

from itertools import accumulate, groupby
from typing import Any

from accel.backends.reporting import format_bytes
from accel.rehearsal.full_size.kinds import KINDS

_WIDTH, _HEIGHT = 72, 12


def draw(series: list[dict[str, Any]]) -> list[str]:
    count = len(series)
    stretches = (series[count * at // _WIDTH : -(-count * (at + 1) // _WIDTH)] for at in range(_WIDTH))
    columns = [max(stretch, key=lambda point: point["bytes"]) for stretch in stretches]
    top = max(point["bytes"] for point in columns)
    lines = []
    for row in range(_HEIGHT, 0, -1):
        label = format_bytes(top * row / _HEIGHT) if row % (_HEIGHT // 4) == 0 else ""
        level = top * (row - 0.5) / _HEIGHT
        lines.append(f"{label:>9} |{''.join(_letter(point, level) for point in columns)}".rstrip())
    phases = [(phase, len(list(run))) for phase, run in groupby(point["phase"] for point in columns)]
    axis = "".join("+".ljust(width, "-") for _, width in phases)
    names = "".join((phase if len(phase) < width else phase[0]).ljust(width) for phase, width in phases)
    return [*lines, f"{'0':>9}  {axis}", f"{'':9}  {names}".rstrip()]


def _letter(point: dict[str, Any], level: float) -> str:
    tops = zip(KINDS.values(), accumulate(point[kind] for kind in KINDS), strict=True)
    return next((letter for (letter, _), top in tops if top > level), " ")
