"""What runs in each rehearsed process: the backend, a watcher, and then the user's script."""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial, wraps
from importlib import import_module
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

import accel
from accel.backends.deepspeed import skip_compiling_collectives
from accel.backends.selection import SIMULATORS
from accel.errors import BackendError
from accel.processes import run_program
from accel.rehearsal.findings import Finding
from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.process import read_job
from accel.rehearsal.scratch_copy import Guard
from accel.simulators import startup
from accel.simulators.callers import Place, callers, is_users
from accel.simulators.imports import AfterImport
from accel.simulators.packages import cache_folder

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from accel.backends.base import Accelerator
    from accel.backends.redirect import Redirection

COPY_FOLDER = "copy"
_LONGEST_MESSAGE = 600


@dataclass(frozen=True)
class BackwardPass:
    run: Callable[[], object]
    # The tensors or graph edges that it starts from.
    roots: Sequence[object]
    # True for `backward`, which adds to `.grad`, and False for `autograd.grad`.
    accumulates: bool
    # Whether it runs inside another pass, as under reentrant activation checkpointing.
    is_nested: bool


class Watcher:
    """Observes a script from inside its process. It is made after the backend has loaded."""

    def __init__(self, journal: JournalWriter, hw: Accelerator, options: Mapping[str, Any]) -> None:
        self.journal, self.hw, self.options = journal, hw, options

    def start(self, redirection: Redirection) -> None:
        """CUDA's calls now go to the backend, and the script's first line is next."""

    def run_backward(self, backward: BackwardPass) -> object:
        return backward.run()

    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self, optimizer: Optimizer) -> None: ...

    def after_manual_step(self) -> None:
        """A backward pass has ended in a script that has no optimizer."""

    def finish(self) -> None:
        """The script has ended, failed or reached a limit. At the time limit, another thread calls this."""


def caches() -> list[Path]:
    """Folders whose writes are kept, so that downloads and compiled kernels survive the run."""
    setting = os.environ.get
    home = setting("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = setting("HF_HOME") or f"{home}/huggingface"
    folders = (
        cache_folder().parent,
        setting("HF_HUB_CACHE") or f"{hugging_face}/hub",
        setting("HF_DATASETS_CACHE") or f"{hugging_face}/datasets",
        f"{setting('TORCH_HOME') or home + '/torch'}/hub",
    )
    found = {Path(folder).expanduser().resolve() for folder in folders}
    found = {folder for folder in found if not Path.cwd().is_relative_to(folder)}
    return sorted(folder for folder in found if not found & set(folder.parents))


def main(folder: str, script: str, name: str) -> None:
    rehearsal = _Rehearsal(folder, name)
    del sys.path[0]  # The bootstrap put accel's own folder there.
    rehearsal.run(partial(run_program, [script, *rehearsal.job.program[1:]]))


def write_failure(journal: JournalWriter, kind: str, rule: str, message: str, places: list[Place]) -> None:
    finding = Finding.at(places, journal.backend, kind, rule, message)
    journal.write("failure", time=time.time(), finding=asdict(finding))


class _Rehearsal:
    def __init__(self, folder: str, name: str) -> None:
        scratch = Path(folder)
        self.job = read_job(scratch)
        self._journal = JournalWriter(scratch / f"{name}.jsonl", self.job.backend)
        self._finishing = threading.Lock()
        if (scratch / COPY_FOLDER).exists():
            Guard([scratch, *caches()]).install()
        hw = self._load_backend()
        AfterImport("deepspeed", skip_compiling_collectives)
        self._journal.backend = hw.name

        module, _, class_name = self.job.watcher.partition(":")
        self._watcher = getattr(import_module(module), class_name)(self._journal, hw, self.job.options)
        # Taken before the redirection wraps it: a spawned process must make its watcher first, then redirect.
        preparation = spawn.get_preparation_data
        self._watcher.start(accel.redirect_cuda())
        # Imported here because it loads torch, which must follow the simulator.
        from accel.rehearsal.steps import StepLimit

        StepLimit(self.job.steps, self._watcher, self._stop).install()
        spawn.get_preparation_data = lambda child: {  # type: ignore[assignment]
            **preparation(child),
            "rehearsal": _SpawnHook(folder, f"{name}.{child.replace(os.sep, '')}"),
        }
        facts = hw.capabilities
        self._journal.write("start", backend=hw.name, hardware=facts.hardware, simulation=facts.simulation)
        timer = threading.Timer(self.job.timeout, self._out_of_time)
        timer.daemon = True
        timer.start()

    def _load_backend(self) -> Accelerator:
        try:
            hw = accel.get_accelerator(self.job.backend)
        except BackendError as error:
            self._journal.write("unusable", message=str(error))
            os._exit(2)
        startup.stay_quiet_at_exit()
        if hw.name in SIMULATORS:
            startup.load_in_child_processes()
        if hw.device_type != "cpu":
            _let_meshes_select_the_device(hw)
        return hw

    def run(self, script: Callable[[], object]) -> None:
        try:
            script()
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                self.fail(error)
        self.finish()
        self._journal.write("finished")

    def fail(self, error: BaseException) -> None:
        lines = [
            Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            lines.append(Place(error.filename, error.lineno))
        traceback.print_exception(error)
        self.finish()
        kind, rule, message = _describe(error)
        simulator = self._journal.backend in SIMULATORS and startup.driver(self._journal.backend)
        if simulator and simulator.fetched_torch() and _is_from_importing_a_library(error):
            kind, message = (
                "not-simulated",
                f"A library does not load beside the simulator's own torch. {message}",
            )
        write_failure(self._journal, kind, rule, message, callers(reversed(lines)))
        threading.Event().wait()

    def finish(self) -> None:
        if self._finishing.acquire(blocking=False):
            self._watcher.finish()
            self._journal.write_counts()

    def _stop(self) -> None:
        self.finish()
        self._journal.write("step limit")
        # It waits to be ended, since leaving would break another rank's last collective.
        threading.Event().wait()

    def _out_of_time(self) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        lines = (Place(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))
        idle = time.monotonic() - self._journal.last_written > self.job.timeout / 4
        self._journal.write("out of time", places=callers(lines), idle=idle)
        self.finish()


def _let_meshes_select_the_device(hw: Accelerator) -> None:
    """Hide from DeviceMesh that accel initialised the device, or it would not select LOCAL_RANK's."""
    module: Any = getattr(import_module("torch"), hw.device_type)
    was_initialized = module.is_initialized

    def is_initialized() -> bool:
        is_mesh = sys._getframe(1).f_globals.get("__name__") == "torch.distributed.device_mesh"
        return was_initialized() and not (
            is_mesh and not hw.current_device() and not hw.max_memory_allocated()
        )

    module.is_initialized = is_initialized


def _is_from_importing_a_library(error: BaseException) -> bool:
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    importing = [code for code in codes if code.co_name == "<module>"]
    is_missing = isinstance(error, ModuleNotFoundError)
    return not is_missing and bool(importing[1:]) and not is_users(importing[-1].co_filename)


def _describe(error: BaseException) -> tuple[str, str, str]:
    """The kind, the rule and the message of an error that ended the script."""
    if isinstance(error, SystemExit):
        return "breaks", "exit", f"The script exited with {error.code!r}."
    if rule := getattr(error, "broken_rule", None):
        return "not-simulated" if rule == "not-simulated" else "breaks", rule, error.explanation  # type: ignore[attr-defined]
    text = str(error).partition("[ERROR]")[0].strip()
    if len(text) > _LONGEST_MESSAGE:
        # A DataLoader's error holds its worker's traceback, and ends with the cause.
        text = f"{text[: _LONGEST_MESSAGE // 2]} … {text[-_LONGEST_MESSAGE // 2 :]}"
    message = f"{type(error).__name__}: {text}".removesuffix(": ")
    if isinstance(error, ImportError):
        from accel.rehearsal.watching.substitutes import ADVICE

        if advice := ADVICE.get(str(error.name).partition(".")[0]):
            return "breaks", "import", f"{message}. It needs CUDA. {advice}"
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EOVERFLOW, errno.EXDEV):
        return "not-simulated", "protected", f"The protection of your files stopped the script. {message}"
    if isinstance(error, (KeyError, ValueError)) and "RANK" in str(error) and "RANK" not in os.environ:
        message += ". The script expects a launcher: give --nproc."
    return "breaks", "out-of-memory" if "OutOfMemory" in type(error).__name__ else "error", message


class _SpawnHook:
    """Unpickled by a process that the script spawns, before it imports the script."""

    def __init__(self, folder: str, name: str) -> None:
        self._arguments = folder, name

    def __reduce__(self) -> tuple[Callable[[str, str], None], tuple[str, str]]:
        return _watch_spawned_process, self._arguments


def _watch_spawned_process(folder: str, name: str) -> None:
    rehearsal = _Rehearsal(folder, name)
    # torch's wrapper turns a rank's error into text, so the function inside it is run here.
    spawning: Any = import_module("torch.multiprocessing.spawn")
    wrap = spawning._wrap

    @wraps(wrap)
    def watched(function: Callable[..., object], *args: Any) -> None:
        wrap(lambda *given: rehearsal.run(partial(function, *given)), *args)

    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def start(process: BaseProcess, *args: Any, **kwargs: Any) -> int:
        process.run = partial(rehearsal.run, process.run)  # type: ignore[method-assign]
        return bootstrap(process, *args, **kwargs)

    spawning._wrap, BaseProcess._bootstrap = watched, start  # type: ignore[attr-defined]
