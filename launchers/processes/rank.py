"""What runs in each rank: the user's program, with its error kept for the launcher to show once."""

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import accel
from accel.backends.selection import selected_simulator
from accel.errors import AccelError, BackendError
from accel.launchers.terminal import error_line
from accel.processes import run_program
from accel.simulators import startup

# How many times the job has been started again. Set only in ranks of accel's own launcher.
ATTEMPT_VARIABLE = "ACCEL_ATTEMPT"
# Imports the launcher's own copy of accel, whatever the working folder holds.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from accel.launchers.processes import rank; rank.main()"
)


@dataclass(frozen=True, order=True)
class Failure:
    time: float
    code: int
    message: str

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def python_arguments(errors: Path, program: tuple[str, ...], redirect_cuda: bool) -> list[str]:
    package_root = str(Path(accel.__file__).parents[1])
    mode = "redirect" if redirect_cuda else "plain"
    return ["-u", "-c", _BOOTSTRAP, package_root, str(errors), str(os.getpid()), mode, *program]


def recorded_failures(errors: Path) -> list[Failure]:
    return sorted(Failure(**json.loads(path.read_text())) for path in errors.glob("*.json"))


def main() -> None:
    errors, launcher, mode, *program = sys.argv[1:]
    if os.getppid() != int(launcher):
        sys.exit("accel: the launcher is gone")
    del sys.path[0]
    sys.path[:] = [entry for entry in sys.path if entry]
    rank = os.environ["RANK"]
    try:
        if program[:2] != ["-m", "accel"] and (simulator := selected_simulator()):
            _load_simulator(simulator)
        with _redirected() if mode == "redirect" else nullcontext():
            _run(program)
        return
    except SystemExit as exit:
        if not exit.code:
            return
        code = exit.code % 256 or 1 if isinstance(exit.code, int) else 1
        said = "" if isinstance(exit.code, int) else f"{exit.code}\n"
        failure = Failure(time.time(), code, f"{said}accel: rank {rank} exited with code {code}.")
    except KeyboardInterrupt:
        failure = Failure(time.time(), 130, "accel: interrupted")
    except Exception as error:
        failed_at = time.time()
        # A user's script keeps its traceback, which shows the line that made the mistake.
        if isinstance(error, AccelError) and program[:2] == ["-m", "accel"]:
            failure = Failure(failed_at, 2, error_line(error))
        else:
            code = 2 if isinstance(error, AccelError) else 1
            failure = Failure(failed_at, code, f"{_users_traceback(error)}accel: rank {rank} failed first.")
    startup.stay_quiet_at_exit()
    try:
        partial = Path(errors, f"{rank}.partial")
        partial.write_text(failure.to_json())
        partial.rename(partial.with_suffix(".json"))
    except OSError:
        print(failure.message, file=sys.stderr)
    sys.exit(failure.code)


def _load_simulator(name: str) -> None:
    """Before the script's first line. If that fails, the script must not go on to train on the host."""
    try:
        startup.load(name, whole_process=True)
    except BackendError:
        accel.get_accelerator(name)  # Raises the same cause, with the usual advice.
    startup.load_in_child_processes()


@contextmanager
def _redirected() -> Iterator[None]:
    # Left in force, for whatever the script runs at exit.
    redirection = accel.redirect_cuda()
    try:
        yield
    finally:
        accel.print_rank_0(redirection, file=sys.stderr)


def _run(program: list[str]) -> None:
    if program[:2] == ["-m", "accel"]:
        from accel.launchers.cli import run

        sys.exit(run(program[2:]))
    run_program(program)


def _users_traceback(error: Exception) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, run_program.__module__, "runpy"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
