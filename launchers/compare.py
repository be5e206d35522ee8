"""`accel compare`: do these runs follow one curve, and if not, where do they first differ?"""

import json
import math
import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.errors import DataError, SettingsError
from accel.launchers.plots import Metrics, plot_losses
from accel.launchers.terminal import say
from accel.textfiles import TextFile, read_text

_FORMATS = (".png", ".svg", ".pdf")


def run(args: Namespace) -> int:
    if len(args.runs) < 2:
        raise SettingsError("There is nothing to compare one run with. Give two or more run folders.")
    if not 0 <= args.tolerance < math.inf:
        raise SettingsError(
            f"--tolerance {args.tolerance} is not a relative gap. Give 0 or more, such as 1e-4."
        )
    if Path(args.out).suffix.lower() not in _FORMATS:
        raise SettingsError(f"--out {args.out} does not name a picture. End it with {', '.join(_FORMATS)}.")
    runs = {name: read_metrics(name) for name in args.runs}
    first, first_differences = args.runs[0], []
    for other in args.runs[1:]:
        step, verdict = _compare(runs[first], runs[other], args.tolerance)
        say(f"{first} and {other} {verdict}")
        for difference in _differences(first, other):
            say(f"  {difference}")
        first_differences += [] if step is None else [step]
    try:
        plot_losses(runs, args.out, min(first_differences, default=None))
    except OSError as error:
        raise DataError(f"Cannot write {args.out}: {error.strerror}. Choose another --out.") from None
    say(f"The curves are in {args.out}.")
    return 0


def read_metrics(run: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The lines of a run folder's metrics.jsonl, or of that file itself, in order of step."""
    path = Path(run, "metrics.jsonl") if os.path.isdir(run) else Path(run)
    by_step, bad_line = {}, None
    for number, text in enumerate(TextFile(path).lines(), 1):
        if not text.strip():
            continue
        if bad_line:
            break
        try:
            line = json.loads(text)
            if type(line["step"]) is not int or not isinstance(line["loss"], int | float | None):
                raise TypeError
            float(line["step"] + (line["loss"] or 0))  # overflows for numbers that cannot be plotted
            by_step[line["step"]] = line
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            bad_line = number
    else:
        # A live or killed run may have written half of its last line.
        if by_step:
            return [by_step[step] for step in sorted(by_step)]
    if bad_line:
        raise DataError(
            f"{path}, line {bad_line}: not JSON with a step and a loss. Repair or remove that line."
        )
    raise DataError(f"{path} holds no steps yet. Give a run that has trained.")


def _compare(ours: Metrics, theirs: Metrics, tolerance: float) -> tuple[int | None, str]:
    a, b = (
        {line["step"]: math.nan if line["loss"] is None else line["loss"] for line in run}
        for run in (ours, theirs)
    )
    gaps = {step: _gap(a[step], b[step]) for step in a if step in b}
    if not gaps:
        return None, "have no step in common."
    step = next((step for step, gap in gaps.items() if gap > tolerance), None)
    if step is not None:
        return step, (
            f"first differ at step {step}: loss {a[step]:.7g} against {b[step]:.7g} "
            f"(relative gap {gaps[step]:.1e}, tolerance {tolerance:g})."
        )
    largest = max(gaps.values())
    agreement = f"agree within {tolerance:g} (largest gap {largest:.1e})" if largest else "are identical"
    lengths = "" if len(a) == len(b) == len(gaps) else f" They have {len(a)} and {len(b)}."
    return None, f"{agreement} on all {len(gaps)} steps in common.{lengths}"


def _gap(a: float, b: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return 0.0 if math.isfinite(a) == math.isfinite(b) else math.inf
    return 0.0 if a == b else abs(a - b) / max(abs(a), abs(b))


def _differences(first: str, other: str) -> list[str]:
    a, b = _choices(Path(first)), _choices(Path(other))
    return [
        f"{name.rstrip('_')}: {a[name]} against {b[name]}"
        for name in a
        if name in b and name != "out" and a[name] != b[name]
    ]


def _choices(folder: Path) -> dict[str, Any]:
    """A run's settings and its plan's choices, as far as the folder still has them."""
    choices = {}
    unreadable = DataError, ValueError, KeyError, TypeError, AttributeError, RecursionError
    with suppress(*unreadable):
        choices.update(json.loads(read_text(folder / "run.json", 2**20))["settings"])
    with suppress(*unreadable):
        plan = json.loads(read_text(folder / "plan.json", 2**20))
        choices.update({name: choice["value"] for name, choice in plan["choices"].items()})
    return choices
