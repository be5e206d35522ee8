"""The result of the conformance suite, as Markdown for a bug tracker and as JSON."""

import dataclasses
import platform
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import accel
from accel.backends.base import Accelerator

_LONGEST_CELL = 200


@dataclass(frozen=True)
class Outcome:
    name: str
    # "passed", "failed" or "skipped".
    status: str
    # What was measured, what was wrong, or why it does not apply.
    detail: str
    seconds: float
    traceback: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    backend: str
    simulated: bool
    machine: dict[str, str]
    outcomes: tuple[Outcome, ...]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def summary(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        tally = ", ".join(f"{counts[key]} {key}" for key in ("failed", "passed", "skipped") if counts[key])
        return f"{self.backend}{' (a simulation)' if self.simulated else ''}: {tally}"

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        lines = [f"# accel conformance on {self.summary}", "", "| machine | |", "|---|---|"]
        lines += [f"| {name} | {_cell(value)} |" for name, value in self.machine.items()]
        lines += ["", "| check | result | detail |", "|---|---|---|"]
        for outcome in self.outcomes:
            status = "**FAILED**" if outcome.status == "failed" else outcome.status
            lines.append(f"| {outcome.name} | {status} | {_cell(outcome.detail)} |")
        for outcome in self.failures:
            lines += _section(outcome.name, outcome.traceback or outcome.detail)
        warned = [f"{outcome.name}: {text}" for outcome in self.outcomes for text in outcome.warnings]
        if warned:
            lines += _section("Warnings", "\n".join(warned))
        return _fit_to_publish("\n".join(lines))


def describe_machine(hw: Accelerator) -> dict[str, str]:
    facts = {
        "accel": accel.__version__,
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
        "system": platform.platform(),
    }
    try:
        facts |= {**hw.versions(), "devices": str(hw.device_count())}
    except Exception as error:  # A broken backend needs its report most.
        facts["versions"] = f"unreadable ({type(error).__name__}: {error})"
    for field in dataclasses.fields(hw.capabilities):
        value = getattr(hw.capabilities, field.name)
        listed = isinstance(value, (frozenset, tuple, dict))
        facts[field.name] = (", ".join(sorted(value)) or "none") if listed else str(value)
    return facts


def _cell(text: str) -> str:
    line = " ".join(text.split())
    line = line if len(line) <= _LONGEST_CELL else f"{line[:_LONGEST_CELL]}..."
    return re.sub(r"([|<`])", r"\\\1", line)


def _section(title: str, text: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return ["", f"## {title}", "", fence, text.rstrip(), fence]


def _fit_to_publish(text: str) -> str:
    """Without the user's name in paths, and without a vendor's terminal colours."""
    plain = re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
    home = str(Path.home())
    return re.sub(rf"{re.escape(home)}(?=[/\\])", "~", plain) if len(home) > 1 else plain
