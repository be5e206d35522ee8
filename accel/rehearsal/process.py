"""Runs a script in processes of its own, with the user's files protected, for some steps or seconds."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import accel
from accel.errors import BackendError
from accel.processes import kill_descendants, local_job_variables, loopback_variables
from accel.rehearsal.findings import Finding
from accel.rehearsal.journal import Journal

_BOOTSTRAP = "import sys; sys.path[0] = sys.argv[1]; from accel.rehearsal.{} import main; main(*sys.argv[2:])"
_LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# No tracking and no plot windows; repeatable hashes, and output that survives a kill.
_SCRIPT_VARIABLES = {
    "WANDB_MODE": "disabled",
    "MPLBACKEND": "agg",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
}
_POLL_SECONDS = 0.05
# For loading torch and a simulator, which may have to compile its stub.
_START_SECONDS = 600
# For the ranks to write their stacks, once the time limit has passed.
_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    # A script and its arguments, or "-m", a module and its arguments.
    program: Sequence[str]
    backend: str
    # A subclass of `accel.rehearsal.rank.Watcher` as "module:name", and JSON for it.
    watcher: str
    steps: int
    # Counted from the script's first line.
    timeout: float
    options: Mapping[str, Any] = field(default_factory=dict)
    # With None the script starts as under plain `python`, and otherwise as under torchrun.
    nproc: int | None = None
    # Variables to set, or with None to remove.
    environment: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    journals: list[Journal]
    # "finished", "failed", "steps" or "time" for a limit that was reached, or "stopped" by `should_stop`.
    ending: str
    seconds: float
    # A sentence that says what was protected from writes.
    protection: str
    # The end of what the script printed.
    output: str

    @property
    def steps(self) -> int:
        return max((len(journal.all("step")) for journal in self.journals), default=0)

    def findings(self) -> list[Finding]:
        """Those of the watchers, and the error that ended the script."""
        found = [finding for journal in self.journals for finding in journal.findings()]
        failures = [entry for journal in self.journals for entry in journal.all("failure")]
        if self.ending == "failed":
            # One rank's end breaks the others' collectives, so the earliest is the cause.
            first = Finding(**min(failures, key=lambda entry: entry["time"])["finding"])
            output_tail = _last_line(self.output)
            if first.rule == "exit" and output_tail:
                first = replace(first, message=f"{first.message} Its last output: {output_tail}")
            found.append(first)
        return found


def python_command(module: str, *arguments: str) -> list[str]:
    """Calls `main` in a module of this package, from this copy of accel."""
    return [sys.executable, "-c", _BOOTSTRAP.format(module), str(Path(accel.__file__).parents[1]), *arguments]


def read_job(scratch: Path) -> Job:
    return Job(**json.loads((scratch / "job.json").read_text("utf-8")))


def run_script(job: Job, should_stop: Callable[[list[Journal]], object] = lambda journals: False) -> Run:
    """No process is left running afterwards. Raises BackendError if the backend does not load."""
    with _scratch_folder() as scratch:
        (scratch / "job.json").write_text(json.dumps(asdict(job)), "utf-8")
        with (scratch / "output").open("wb") as output:
            supervisor = subprocess.Popen(
                python_command("supervisor", str(scratch)),
                env=_environment(job),
                # It ends the ranks when this pipe closes, so they never outlive this process.
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        journals: dict[Path, Journal] = {}

        def read() -> list[Journal]:
            for path in scratch.glob("*.jsonl"):
                journals.setdefault(path, Journal(path)).read_on()
            return sorted(journals.values(), key=lambda journal: (journal.rank, journal.name))

        try:
            ending, seconds = _await_ending(job, read, lambda: supervisor.poll() is None, should_stop)
        finally:
            end_process_tree(supervisor.pid)
            supervisor.communicate()
        output_tail = _tail(scratch / "output")
        refusals = [entry["message"] for journal in read() for entry in journal.all("unusable")]
        if refusals or ending == "unusable":
            last_line = _last_line(output_tail)
            raise BackendError(refusals[0] if refusals else f"{job.backend} did not start: {last_line}")
        return Run(read(), ending, seconds, (scratch / "protection").read_text("utf-8"), output_tail)


def _await_ending(
    job: Job,
    read: Callable[[], list[Journal]],
    is_running: Callable[[], bool],
    should_stop: Callable[[list[Journal]], object],
) -> tuple[str, float]:
    launched, started = time.monotonic(), None
    while True:
        running, journals, now = is_running(), read(), time.monotonic()
        if started is None and any(journal.all("start") for journal in journals):
            started = now
        if started is None:
            if not running or now > launched + _START_SECONDS or any(j.all("exit") for j in journals):
                return "unusable", 0.0
        elif should_stop(journals):
            return "stopped", now - started
        elif ending := _ending(journals, job.nproc or 1):
            return ending, now - started
        elif not running:
            return "unusable", 0.0
        elif now > started + job.timeout + _GRACE_SECONDS:
            return "time", job.timeout
        time.sleep(_POLL_SECONDS)


def _ending(journals: list[Journal], ranks: int) -> str | None:
    if any(journal.all("failure") for journal in journals):
        return "failed"
    endings = set()
    for rank in range(ranks):
        own = [journal for journal in journals if journal.rank == rank]
        training = [journal for journal in own if journal.all("step")]
        if training and all(journal.all("step limit") for journal in training):
            endings.add("steps")
        elif any(journal.all("exit") for journal in own):
            endings.add("finished")
        else:
            return None
    return max(endings)


def _environment(job: Job) -> dict[str, str]:
    variables: dict[str, str | None] = {
        **os.environ,
        **_SCRIPT_VARIABLES,
        **dict.fromkeys(_LAUNCHERS_VARIABLES),
    }
    variables |= {"ACCEL_BACKEND": job.backend, "DS_ACCELERATOR": None}
    if job.nproc:
        variables |= local_job_variables(job.nproc)
        variables.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // job.nproc)))
    variables |= loopback_variables()
    return {name: value for name, value in {**variables, **job.environment}.items() if value is not None}


def end_process_tree(supervisor: int) -> None:
    """Kill the supervisor with this pid, its process group, and descendants that have left the group."""
    kill_descendants(supervisor)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(supervisor, signal.SIGKILL)


def _last_line(output: str) -> str:
    """torch_npu adds a line of its own after every error."""
    return output.partition("\n[ERROR]")[0].strip().rpartition("\n")[2][-300:]


def _tail(path: Path, size: int = 8000) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode("utf-8", "replace")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix="accel-")).resolve()
    try:
        yield scratch
    finally:
        # An overlay leaves a folder that has no permissions.
        for folder in scratch.glob("layer-*/work/*"):
            with suppress(OSError):
                folder.chmod(0o700)
        shutil.rmtree(scratch, ignore_errors=True)
