"""Runs a script on each backend in turn, and compares each run with the reference."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from accel.backends.selection import SIMULATORS
from accel.rehearsal.compare import Comparison, Difference, first_untrained
from accel.rehearsal.findings import CUDA_RULE, Finding
from accel.rehearsal.journal import Entry
from accel.rehearsal.markup import short_path
from accel.rehearsal.mismatch import CollectiveMatcher, find_deadlock
from accel.rehearsal.process import Job, Run, run_script
from accel.rehearsal.recording import Recording
from accel.rehearsal.report import Outcome, Report
from accel.rehearsal.trace import INPUT, Value
from accel.simulators import startup
from accel.simulators.profiles import PROFILE_VARIABLE

Traces = Mapping[str, list[Value]]

REFERENCE = "cpu"
_WATCHER = "accel.rehearsal.watching.watcher:PortingWatcher"
# The redirections that put a tensor on a device.
_PLACEMENTS = (".cuda()", "Tensor.to", "Module.to", "device=", "torch.device")


@dataclass(frozen=True)
class Request:
    program: Sequence[str]
    backends: Sequence[str]
    steps: int
    timeout: float
    nproc: int | None = None
    # Takes the place of the CPU's run as the reference.
    against: Recording | None = None
    # Whether the CPU runs only to be compared with.
    adds_reference: bool = False


class _Rehearsed:
    """One backend's run."""

    def __init__(self, request: Request, backend: str) -> None:
        environment: dict[str, str | None] = {"TORCHDYNAMO_DISABLE": "1"}
        if _profile_is_for_other_simulator(backend):
            environment[PROFILE_VARIABLE] = None
        job = Job(
            request.program, backend, _WATCHER, request.steps, request.timeout, {}, request.nproc, environment
        )
        matcher = CollectiveMatcher()
        self.run: Run = run_script(
            job, lambda journals: matcher.find_mismatch(journals) or matcher.waits_for_stopped_rank(journals)
        )
        self.facts = self.entries("start")[0]
        self.backend = self.facts["backend"]
        self.traces = {
            journal.name: [Value.from_json(entry) for entry in journal.all("value")]
            for journal in self.run.journals
            if journal.all("value")
        }
        mismatch = matcher.find_mismatch(self.run.journals) or find_deadlock(self.run.journals)
        # Some transports crash on a mismatch. That crash is not reported as a second fault.
        self.ending = "failed" if mismatch else self.run.ending.replace("stopped", "steps")
        self.findings = self.run.findings()
        if mismatch:
            self.findings = [*replace(self.run, ending="stopped").findings(), mismatch]
        self.compared_with: str | None = None
        self.compared = 0

    def entries(self, entry_type: str) -> list[Entry]:
        return [entry for journal in self.run.journals for entry in journal.all(entry_type)]

    def add(self, kind: str, rule: str, message: str, places: Sequence[Sequence[object]] = ()) -> None:
        self.findings.append(Finding.at(places, self.backend, kind, rule, message))


def rehearse(request: Request, say: Callable[[str], None]) -> tuple[Report, Recording]:
    """The report, and a recording of the first backend's run. `say` is told of each run as it starts."""

    def run_on(backend: str) -> _Rehearsed:
        say(backend)
        return _Rehearsed(request, backend)

    runs = [run_on(backend) for backend in [*[REFERENCE] * request.adds_reference, *request.backends]]
    # The CPU is the reference, unless the script fails there or exits because it finds no card.
    reference = max(
        runs,
        key=lambda run: (
            run.run.steps > 0,
            run.run.steps > 0 or run.ending != "failed",
            run.backend == REFERENCE,
        ),
    )
    repeat = cache(lambda run: (run.traces, run_on(run.backend).traces))
    for run in runs:
        if request.against:
            _compare(
                run,
                request.against.traces,
                f"the recording from {request.against.backend}",
                partial(repeat, run),
            )
        elif run is not reference:
            _compare(run, reference.traces, reference.backend, partial(repeat, reference))
            _check_redirections(run, reference)
            _check_that_it_trains(run, reference)
        _note_limits(run, request)
    # Cards that all differ from the CPU, say by shuffling only on a card, are also compared with each other.
    differing = [run for run in runs if any(finding.rule == "values" for finding in run.findings)]
    for run in differing[1:] if not request.against else ():
        _compare(run, differing[0].traces, differing[0].backend, partial(repeat, differing[0]))
    if request.adds_reference and any(run.ending != "failed" for run in runs[1:]):
        runs[0].findings = [
            _as_lost_reference(finding)
            for finding in runs[0].findings
            if finding.kind == "breaks" or finding.rule == "time"
        ]
    first = runs[0]
    recording = Recording(first.backend, first.facts["hardware"], request.steps, request.nproc, first.traces)
    return _report(request, runs), recording


def _compare(
    run: _Rehearsed, reference: Traces, name: str, twice: Callable[[], tuple[Traces, Traces]]
) -> None:
    """Add a finding at the first difference. `twice` repeats a run, to rule out nondeterministic values."""
    failed_own_check = any(finding.rule in ("error", "exit") for finding in run.findings)
    run.compared = 0
    for process in sorted(run.traces.keys() & reference.keys()):
        run.compared_with = name
        if untrained := first_untrained(run.traces[process], reference[process]):
            message = (
                f"{untrained.identity} trains on {name} and not here. A Parameter that is moved with .to() "
                "becomes a plain tensor: move the module, or create the Parameter on the device."
            )
            return run.add("differs", "values", message, _place(untrained))
        comparison = Comparison(run.traces[process], reference[process])
        run.compared += comparison.compared
        difference = comparison.first_difference(failed_own_check)
        if difference:
            first, second = (traces.get(process, []) for traces in twice())
            between_repeats = Comparison(second, first)
            if nondeterministic := between_repeats.first_difference(failed_own_check):
                message = (
                    f"Two runs on one backend differ in {nondeterministic.value.name}, so what follows "
                    "from it was not compared. Seed its random source, and do not use the clock in it."
                )
                run.add("not-simulated", "unrepeatable", message, _place(nondeterministic.value))
            if unrepeatable := between_repeats.differing_keys(and_all_later=bool(nondeterministic)):
                comparison = Comparison(run.traces[process], reference[process], unrepeatable)
                difference = comparison.first_difference(failed_own_check)
        if difference:
            rank = f" on rank {process}" if len(run.traces) > 1 else ""
            run.add(
                "differs",
                "values",
                _describe(difference, name, rank),
                _place(difference.branch or difference.value),
            )
            return
        if comparison.scalers_diverged:
            message = (
                f"fp16 gradients overflowed in only one of this run and {name}, which ended the comparison."
            )
            run.add("not-simulated", "loss-scale", message)
            return


def _place(value: Value) -> list[tuple[str, int | None]]:
    return [(os.path.abspath(value.file), value.line)] if value.file else []


def _describe(difference: Difference, reference: str, rank: str) -> str:
    value, error = difference.value, difference.error
    how = "in its shape or in infinite values" if math.isinf(error) else f"by {_percent(error)}"
    differs = (
        f"differs from {reference} {how} in step {value.step + 1}{rank}, and is the first value to do so"
    )
    if not difference.branch:
        name = value.name[0].upper() + value.name[1:]
        if value.name.startswith(INPUT):
            return f"{name} {differs}. Look for data that is shuffled or prepared differently on each device."
        return f"{name} {differs}. Look here for a branch on the device, or a kernel that differs."
    where = f" at {short_path(value.file)}:{value.line}" if value.file else ""
    side = f"in the run of {reference}" if difference.branch_in_reference else "on this backend"
    return (
        f"This line runs only {side}. It feeds {value.name}{where}, which {differs}. Make the branches "
        "compute the same; in attention, mind the mask's polarity and the scale."
    )


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def _check_redirections(run: _Rehearsed, reference: _Rehearsed) -> None:
    """Report CUDA calls that the script makes only when it finds a card: it takes any card for a GPU."""
    placed = [entry for entry in run.entries("redirected") if entry["what"] in _PLACEMENTS]
    if (
        reference.backend == REFERENCE
        and reference.ending != "failed"
        and not reference.entries("redirected")
    ):
        for entry in placed:
            message = "This takes any accelerator for a GPU, and this card has no CUDA. Use .to(hw.device)."
            run.add("breaks", CUDA_RULE, message, [entry["place"]])


def _check_that_it_trains(run: _Rehearsed, reference: _Rehearsed) -> None:
    if (
        run.backend != REFERENCE
        and run.ending == "finished"
        and not run.run.steps
        and reference.run.steps > 1
    ):
        message = (
            f"The script ends without a training step, and takes {reference.run.steps} on "
            f"{reference.backend}. Look for an early exit, or an `except` that skips every batch."
        )
        run.add("differs", "steps", message)


def _note_limits(run: _Rehearsed, request: Request) -> None:
    if run.ending == "time":
        places: list[list[object]] = next((entry["places"] for entry in run.entries("out of time")), [])
        done = f"{run.run.steps} of {request.steps} steps" if run.run.steps else "no training step"
        message = (
            f"The script was stopped here after {request.timeout:g} s and {done}. --timeout gives it longer."
        )
        run.add("not-simulated", "time", message, places)
    if run.backend != REFERENCE and run.ending != "failed" and not run.entries("device used"):
        message = (
            "No operator ran on the device, so nothing was rehearsed. Move the model and its data there."
        )
        run.add("not-simulated", "device-unused", message)


def _as_lost_reference(finding: Finding) -> Finding:
    message = f"The CPU's run, which the others are compared with, ends here. {finding.message}"
    return replace(finding, kind="not-simulated", message=message)


def _profile_is_for_other_simulator(backend: str) -> bool:
    """Whether ACCEL_SIM_PROFILE, which both simulators read, names a card of the other one."""
    wanted = os.environ.get(PROFILE_VARIABLE, "").strip().lower()
    owners = [name for name in SIMULATORS if wanted in startup.driver(name).PROFILES]
    return bool(owners) and backend not in owners


def _report(request: Request, runs: list[_Rehearsed]) -> Report:
    outcomes, findings = [], {}
    for run in runs:
        peak = max((entry["peak"] for entry in run.entries("memory")), default=None)
        redirected = [
            tuple(entry["place"]) for entry in run.entries("redirected") if run.backend != REFERENCE
        ]
        outcomes.append(
            Outcome(
                run.backend,
                run.facts["hardware"],
                run.facts["simulation"],
                run.ending,
                run.run.steps,
                round(run.run.seconds, 1),
                peak,
                run.compared_with,
                run.compared,
                sorted(set(redirected)),
            )
        )
        # Ranks find the same things. The count is that of the rank with the most.
        for finding in sorted(run.findings, key=lambda finding: finding.count):
            findings[finding.identity()] = finding
    return Report(list(request.program), outcomes, list(findings.values()), runs[0].run.protection)
