"""`accel rehearse --for`: the first rank of a job on hardware that is not at hand, run with shapes only."""

from pathlib import Path
from typing import Any

from accel.errors import SettingsError
from accel.plan.hardware import machine_for
from accel.rehearsal.full_size.report import FullSizeReport
from accel.rehearsal.full_size.target import environment_of, simulator_of
from accel.rehearsal.markup import one_line
from accel.rehearsal.process import Job, run_script

_WATCHER = "accel.rehearsal.full_size.watcher:FullSizeWatcher"
# The second step is the first that has the optimizer's state throughout.
_PLAN_STEPS, _PLAN_SECONDS = 2, 1800


def rehearse_at_full_size(hardware: str, program: list[str], steps: int, timeout: float) -> FullSizeReport:
    """`hardware` is written as for `accel plan --for`, and `program` is a script with its arguments."""
    machine = machine_for(hardware)
    if program[0] != "-m" and not Path(program[0]).is_file():
        raise SettingsError(f"There is no script {one_line(program[0])}.")
    options = {
        "native_bf16": machine.capabilities.native_bf16,
        "native_fp16": machine.capabilities.native_fp16,
        "host_memory": machine.host_memory,
    }
    job = Job(program, simulator_of(machine), _WATCHER, steps, timeout, options, 1, environment_of(machine))
    return FullSizeReport.of(machine, job, run_script(job))


def measured_plan(hardware: str, program: list[str]) -> tuple[dict[str, Any], str]:
    """The plan that a script's `accel.prepare` makes there, with measured memory, as JSON and as text."""
    report = rehearse_at_full_size(hardware, program, _PLAN_STEPS, _PLAN_SECONDS)
    command = "`accel rehearse --for`"
    if report.stopped_by:
        raise SettingsError(f"The script was not measured. {report.stopped_by} {command} tells more.")
    if not (plan := report.measured.get("plan")) or not report.steps:
        raise SettingsError(
            f"The script trained nothing through accel.prepare, so it has no plan. Use {command}."
        )
    return plan["json"], plan["text"]
