"""The inside of one rank of `run_ranks`, and how calls and results travel to it and back."""

import faulthandler
import importlib.util
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from accel.backends import get_accelerator
from accel.backends.selection import selected_simulator
from accel.simulators import startup

_STACK_SIGNAL = getattr(signal, "SIGUSR2", None)


@dataclass(frozen=True)
class Job:
    call: bytes
    # The file of each module that the call names: pytest loads test files under names no import can find.
    files: dict[str, str]
    environment: dict[str, str]
    join: bool
    folder: Path

    def file(self, rank: int, kind: str) -> Path:
        return self.folder / f"{rank}.{kind}"

    def has_answered(self, rank: int) -> bool:
        return self.file(rank, "result").exists() or self.file(rank, "error").exists()

    def ask_for_stack(self, pid: int | None) -> None:
        if pid and _STACK_SIGNAL:
            with suppress(ProcessLookupError):
                os.kill(pid, _STACK_SIGNAL)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            if value.device.type not in ("cpu", "meta") or value.grad_fn is not None:
                return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        elif isinstance(value, (type, FunctionType)):
            path = getattr(sys.modules.get(value.__module__), "__file__", None)
            if path and value.__module__ != "__main__":
                self.files[value.__module__] = path
        return NotImplemented


def by_reference(value: object) -> tuple[bytes, dict[str, str]]:
    """Pickle `value`, with its tensors on the host, and list the files of the modules it names."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    return buffer.getvalue(), pickler.files


def load(data: bytes) -> Any:
    """Only for bytes that `by_reference` made in this job."""
    return pickle.loads(data)


def serve(job: Job, rank: int) -> None:
    for descriptor, kind in ((1, "out"), (2, "err")):
        with job.file(rank, kind).open("wb") as log:
            os.dup2(log.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    if _STACK_SIGNAL:
        faulthandler.register(_STACK_SIGNAL, job.file(rank, "stack").open("w"), all_threads=False)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(job.environment, RANK=str(rank), LOCAL_RANK=str(rank))
    try:
        _publish(job.file(rank, "result"), _run(job, rank))
    except BaseException:  # pytest's own outcomes are not Exceptions.
        _publish(job.file(rank, "error"), (time.monotonic(), traceback.format_exc()))
        sys.stdout.flush()
        os._exit(1)
    import torch.distributed as dist

    from accel.torch_internals import destroy_process_groups

    if dist.is_initialized():
        # A rank that leaves early would cut off the others' last collective, and rank 0 holds the store.
        world_size = int(job.environment["WORLD_SIZE"])
        while not all(job.file(other, "result").exists() for other in range(world_size)):
            time.sleep(0.01)
        destroy_process_groups()


def _run(job: Job, rank: int) -> object:
    startup.stay_quiet_at_exit()
    startup.load_with_torch(selected_simulator())
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if job.join:
        hw = get_accelerator()
        hw.set_device(rank % hw.device_count() if hw.capabilities.shared_device else rank)
        dist.init_process_group(hw.process_group_backend())
    for name, path in job.files.items():
        _import(name, path)
    function, args = load(job.call)
    return function(*args)


def _import(name: str, path: str) -> None:
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        found = None
    if name in sys.modules or (found and found.origin == path):
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if spec and spec.loader:
        # pickle imports the top-level package of a dotted name too.
        top = name.partition(".")[0]
        if top != name and top not in sys.modules and importlib.util.find_spec(top) is None:
            sys.modules[top] = ModuleType(top)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _publish(path: Path, value: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(by_reference(value)[0])
    draft.rename(path)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
