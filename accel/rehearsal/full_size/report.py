"""What a run at full size has shown, as text, Markdown and JSON."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from accel.backends.reporting import format_bytes
from accel.plan.fit.estimate import HEADROOM
from accel.plan.machine import Machine
from accel.rehearsal import findings as any_rehearsal
from accel.rehearsal.findings import Finding
from accel.rehearsal.full_size.kinds import KINDS
from accel.rehearsal.full_size.picture import draw
from accel.rehearsal.markup import markdown_code, markdown_text, one_line, short_path
from accel.rehearsal.process import Job, Run

_NOTHING: dict[str, Any] = {"peak": None, "series": [], "flops": 0, "collectives": [], "fits": True}
_LINES_OF_A_KIND = 3
# A line that holds less of the peak is left to the JSON, unless it is the largest of its kind.
_SMALLEST_SHARE = 0.02
_LEFT_OUT = "Not counted: the device's runtime, kernels' workspaces and the collective library's own buffers."


@dataclass(frozen=True)
class FullSizeReport:
    machine: Machine
    program: list[str]
    steps: int
    # As the watcher wrote it.
    measured: dict[str, Any]
    findings: list[Finding]
    # Why the run ended before its peak was certain, if it did.
    stopped_by: str | None
    protection: str

    @classmethod
    def of(cls, machine: Machine, job: Job, run: Run) -> "FullSizeReport":
        measured = run.journals[0].last("measured") or _NOTHING
        found = run.findings()
        stop = found.pop() if run.ending == "failed" else None
        if limit := _limit_reached(job, run):
            # Only the second step has the optimizer's state throughout.
            stop = limit if run.steps < min(2, job.steps) or not measured["peak"] else None
            found += [] if stop else [limit]
        elif not stop and not measured["peak"]:
            message = "The script put nothing on the device. Move the model and its data there."
            stop = Finding.at([], job.backend, "not-simulated", "unused", message)
        found = [*filter(None, [stop]), *_judge(machine, job.backend, measured), *found]
        found.sort(key=lambda finding: list(any_rehearsal.KINDS).index(finding.kind))
        why = one_line(f"{_place(stop.file, stop.line)}: {stop.message}".removeprefix(": ")) if stop else None
        return cls(machine, list(job.program), run.steps, measured, found, why, run.protection)

    @property
    def fits(self) -> bool | None:
        """None where the script stopped before that was certain."""
        return None if self.stopped_by and self.measured["fits"] else self.measured["fits"]

    @property
    def passed(self) -> bool:
        return bool(self.fits)

    def to_json(self) -> dict[str, Any]:
        return {
            "program": self.program,
            "hardware": self.machine.profile,
            "devices": self.machine.world_size,
            "passed": self.passed,
            "fits": self.fits,
            "steps": self.steps,
            "capacity": self.machine.device_memory,
            **{name: self.measured[name] for name in ("peak", "flops", "collectives", "series")},
            "findings": [asdict(finding) for finding in self.findings],
            "protection": self.protection,
        }

    def text(self) -> str:
        parts = [[one_line(self._title()), self._verdict()]]
        if self.measured["peak"]:
            rows = self._holders(one_line)
            table = [f"  {name:25} {size:>9}  {place}".rstrip() for name, size, place in rows]
            parts += [["At the peak", *table], [self._caption(), *draw(self.measured["series"])]]
            parts.append(
                [self._work_caption(), *(f"  {a:25} {b:>9}  {c}".rstrip() for a, b, c in self._work())]
            )
        for heading, group in self._groups():
            parts.append([heading, *(f"  {_entry(each, one_line, one_line)}" for each in group)])
        parts.append([_LEFT_OUT, one_line(self.protection)])
        return "\n\n".join("\n".join(part) for part in parts)

    def markdown(self) -> str:
        parts = [[f"## {markdown_text(self._title())}"], [f"**{self._verdict()}**"]]
        if self.measured["peak"]:
            # A table's cell ends at a bar even inside code.
            rows = self._holders(lambda place: markdown_code(place).replace("|", "\\|"))
            parts.append(_table(("at the peak", "size", "allocated at"), rows))
            parts += [[self._caption()], ["```text", *draw(self.measured["series"]), "```"]]
            parts += [[self._work_caption()], _table(("work", "amount", ""), self._work())]
        for heading, group in self._groups():
            parts += [
                [f"### {heading}"],
                [f"- {_entry(each, markdown_code, markdown_text)}" for each in group],
            ]
        parts += [[_LEFT_OUT], [markdown_text(self.protection)]]
        return "\n\n".join("\n".join(part) for part in parts)

    def _title(self) -> str:
        script = short_path(self.program[self.program[0] == "-m"])
        return f"{script} on {self.machine.world_size:,} x {self.machine.profile}: rank 0, with shapes only"

    def _verdict(self) -> str:
        peak, capacity = self.measured["peak"], self.machine.device_memory
        if not peak:
            return "Nothing was measured."
        if self.fits is None:
            verdict = "It stopped early, so whether it fits is not known. So far"
        elif self.fits:
            verdict = "It fits, barely:" if peak["bytes"] > (1 - HEADROOM) * capacity else "It fits:"
        else:
            verdict = "It does not fit:"
        when = f"in the {peak['phase']} phase of step {peak['step']}"
        if (peak["step"], peak["phase"]) == (1, "forward"):
            when = "before the first backward pass"
        return f"{verdict} the peak is {format_bytes(peak['bytes'])} of {format_bytes(capacity)}, {when}."

    def _holders(self, code: Callable[[str], str]) -> list[tuple[str, str, str]]:
        peak, rows = self.measured["peak"], []
        for kind, size in sorted(peak["parts"].items(), key=lambda part: -part[1]):
            own = [holder for holder in peak["holders"] if holder["kind"] == kind and holder["file"]]
            large = [
                each for each in own[1:_LINES_OF_A_KIND] if each["bytes"] >= _SMALLEST_SHARE * peak["bytes"]
            ]
            places = [
                f"{format_bytes(each['bytes'])} at {code(_place(each['file'], each['line'], each['within']))}"
                for each in own[:1] + large
            ]
            if size:
                rows.append((f"{KINDS[kind][1]} ({KINDS[kind][0]})", format_bytes(size), "".join(places[:1])))
                rows += [("", "", place) for place in places[1:]]
        return rows

    def _caption(self) -> str:
        step = self.measured["peak"]["step"]
        return f"Memory over step {step}{', with the set-up before it' * (step == 1)}"

    def _work_caption(self) -> str:
        if self.steps > 1:
            return f"Work of this rank in step {self.steps}"
        return f"Work of this rank, from the script's start{' through step 1' * self.steps}"

    def _work(self) -> list[tuple[str, str, str]]:
        rows = [("FLOPs", f"{self.measured['flops']:.3g}", "in matmuls, convolutions and attention")]
        for row in self.measured["collectives"]:
            calls = f"{row['calls']:,} call{'s' * (row['calls'] > 1)}"
            rows.append(
                (row["kind"], format_bytes(row["bytes"]), f"in {calls}, in a group of {row['ranks']:,}")
            )
        return rows

    def _groups(self) -> list[tuple[str, list[Finding]]]:
        groups: dict[str, list[Finding]] = {}
        for finding in self.findings:
            by_values = finding.rule.startswith("value-")
            heading = "Depends on values" if by_values else any_rehearsal.KINDS[finding.kind]
            groups.setdefault(heading, []).append(finding)
        return list(groups.items())


def _limit_reached(job: Job, run: Run) -> Finding | None:
    journal = run.journals[0]
    if run.ending == "failed" and (entry := journal.last("large file")):
        message = "The run ends at this large file, since a checkpoint of zeros would only fill the disk."
        return Finding.at(entry["places"], job.backend, "not-simulated", "large-file", message)
    if run.ending == "time":
        places = (journal.last("out of time") or {}).get("places", [])
        message = f"The {job.timeout:g} s allowed ran out after {run.steps} optimizer steps."
        return Finding.at(places, job.backend, "not-simulated", "time", message)
    return None


def _judge(machine: Machine, backend: str, measured: dict[str, Any]) -> list[Finding]:
    found = []
    if not measured["fits"]:
        peak, capacity = measured["peak"]["bytes"], machine.device_memory
        message = f"The card is full here. The run went on, and needs {format_bytes(peak - capacity)} more."
        if peak <= capacity:
            message = (
                "The card is full here, although the tensors alone would fit: the allocator has gaps between "
                "its blocks. Set PYTORCH_ALLOC_CONF=expandable_segments:True."
            )
        found.append(Finding.at(measured["full_at"] or [], backend, "breaks", "out-of-memory", message))
    if measured["peak"] and measured["ranks"] != machine.world_size:
        message = (
            f"The script's job has {measured['ranks']:,} of the {machine.world_size:,} ranks, and the "
            "figures are for that. It was started as by torchrun, with the number in WORLD_SIZE."
        )
        found.append(Finding.at([], backend, "warning", "ranks", message))
    return found


def _place(file: str | None, line: int | None, within: str | None = None) -> str:
    return (
        "" if file is None else f"{short_path(file)}:{line}" + (f" in {short_path(within)}" if within else "")
    )


def _entry(finding: Finding, code: Callable[[str], str], prose: Callable[[str], str]) -> str:
    place = _place(finding.file, finding.line, finding.within)
    times = f" ({finding.count:,} times)" * (finding.count > 1)
    return f"{code(place)}{times}: {prose(finding.message)}" if place else prose(finding.message)


def _table(header: tuple[str, str, str], rows: list[tuple[str, str, str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ("---", "--:", "---"), *rows)]
