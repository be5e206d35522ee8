"""A rehearsal's result, as text, Markdown or JSON."""

import linecache
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from accel.backends.reporting import format_bytes
from accel.rehearsal.findings import CUDA_RULE, FAILING_KINDS, KINDS, Finding
from accel.rehearsal.markup import markdown_code, markdown_text, one_line, short_path

_WIDTH = 100
# Findings of each kind in the text and Markdown. The JSON has them all.
_MAX_SHOWN = 20


@dataclass(frozen=True)
class Outcome:
    backend: str
    hardware: str
    simulation: str | None
    # "finished", "failed", or the limit that was reached: "steps" or "time".
    ending: str
    steps: int
    seconds: float
    peak_memory: int | None
    compared_with: str | None
    values_compared: int
    # The files and lines whose CUDA calls were sent to this backend.
    redirected: list[tuple[str, int]]

    def describe(self) -> str:
        steps = f"{self.steps} step{'s' * (self.steps != 1)}"
        ending = {"failed": "failed after", "time": "out of time after", "finished": "ended after"}
        parts = [f"{ending.get(self.ending, 'ran')} {steps}"]
        if self.peak_memory is not None:
            parts.append(f"peak {format_bytes(self.peak_memory)}")
        if self.values_compared:
            parts.append(f"{self.values_compared:,} values compared with {self.compared_with}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Report:
    program: list[str]
    outcomes: list[Outcome]
    findings: list[Finding]
    protection: str
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(finding.kind in FAILING_KINDS for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "program": self.program,
            "backends": [asdict(outcome) for outcome in self.outcomes],
            "findings": [asdict(finding) for finding in self._worst_first()],
            "notes": self._notes(),
        }

    def text(self) -> str:
        lines = [one_line(self._verdict())]
        for kind, groups, more in self._sections():
            lines += ["", KINDS[kind]]
            for finding, backends in groups:
                lines.append(one_line(f"{_where(finding)} {_tags(finding, backends)}").join(("  ", "")))
                lines += [f"    > {one_line(source)}" for source in _source(finding)]
                lines += _wrapped(_message(finding), "    ")
            lines += [f"  and {more} more, which --json lists"] if more else []
        width = max(len(outcome.backend) for outcome in self.outcomes)
        lines.append("")
        lines += [
            f"{each.backend:{width}}  {one_line(f'{each.hardware}: {each.describe()}')}"
            for each in self.outcomes
        ]
        return "\n".join([*lines, *(line for note in self._notes() for line in _wrapped(note, ""))])

    def markdown(self) -> str:
        lines = [f"## {markdown_text(self._verdict())}"]
        for kind, groups, more in self._sections():
            lines += ["", f"### {KINDS[kind]}", ""]
            for finding, backends in groups:
                place = markdown_code(_where(finding)) + " " if finding.file else ""
                quoted = "".join(f": {markdown_code(source)}" for source in _source(finding))
                lines.append(f"- {place}{markdown_text(_tags(finding, backends))}{quoted}  ")
                lines.append(f"  {markdown_text(_message(finding))}")
            lines += [f"- and {more} more, which `--json` lists"] if more else []
        lines += ["", "| backend | hardware | run |", "|---|---|---|"]
        for each in self.outcomes:
            lines.append(
                f"| {' | '.join(map(markdown_text, (each.backend, each.hardware, each.describe())))} |"
            )
        return "\n".join([*lines, *(f"\n{markdown_text(note)}" for note in self._notes())])

    def _verdict(self) -> str:
        name = self.program[1 if self.program[0] == "-m" else 0]
        verdicts = []
        for kind, verb in zip(FAILING_KINDS, ("breaks", "computes differently"), strict=True):
            if backends := list(dict.fromkeys(each.backend for each in self.findings if each.kind == kind)):
                verdicts.append(f"{verb} on {_listed(backends)}")
        if verdicts:
            return f"{name} {', and '.join(verdicts)}."
        cut_short = any(each.ending in ("failed", "time") for each in self.outcomes)
        partly = cut_short or any(each.rule in ("device-unused", "unrepeatable") for each in self.findings)
        everywhere = _listed([outcome.backend for outcome in self.outcomes])
        return f"{name} shows no fault on {everywhere}{', but was only partly rehearsed' * partly}."

    def _worst_first(self) -> list[Finding]:
        return sorted(
            self.findings, key=lambda each: (list(KINDS).index(each.kind), each.file or "", each.line or 0)
        )

    def _sections(self) -> Iterator[tuple[str, list[tuple[Finding, list[str]]], int]]:
        """Each kind, its findings with the backends that share them, and how many are not shown."""
        for kind in KINDS:
            groups: dict[Finding, tuple[Finding, list[str]]] = {}
            for finding in (each for each in self._worst_first() if each.kind == kind):
                groups.setdefault(replace(finding, backend="", count=1), (finding, []))[1].append(
                    finding.backend
                )
            if groups:
                yield kind, list(groups.values())[:_MAX_SHOWN], max(0, len(groups) - _MAX_SHOWN)

    def _notes(self) -> list[str]:
        notes = []
        for each in self.outcomes:
            if each.redirected and not any(finding.rule == CUDA_RULE for finding in self.findings):
                file, line = each.redirected[0]
                notes.append(
                    f"On {each.backend}, CUDA calls were redirected, as at {short_path(file)}:{line}. On the "
                    "card, start the script with `accel launch --redirect-cuda`."
                )
            if "stand-in" in (each.simulation or ""):
                notes.append(
                    f"{each.backend} ran under {each.simulation}, so slow operators were not looked for."
                )
        if any(each.simulation for each in self.outcomes):
            notes.append("A simulator shows nothing of a card's speed or rounding.")
        return [*notes, *self.notes, self.protection]


def _where(finding: Finding) -> str:
    return f"{short_path(finding.file)}:{finding.line}" if finding.file else ""


def _tags(finding: Finding, backends: list[str]) -> str:
    return f"[{finding.rule}] on {_listed(backends)}" + (
        f", {finding.count:,} times" if finding.count > 1 else ""
    )


def _message(finding: Finding) -> str:
    return finding.message + (f" It happens in {short_path(finding.within)}." if finding.within else "")


def _source(finding: Finding) -> list[str]:
    is_code = finding.file is not None and finding.file.endswith(".py")
    text = linecache.getline(finding.file or "", finding.line or 0).strip() if is_code else ""
    return [text[:_WIDTH] + "…" * (len(text) > _WIDTH)] if text else []


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        one_line(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
