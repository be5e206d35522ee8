"""Runs a function on real ranks, each a process of its own, joined over loopback."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from accel.backends.selection import has_device_files, selected_simulator
from accel.errors import AccelError, SettingsError
from accel.processes import kill_descendants, local_job_variables, loopback_variables
from accel.simulators import startup
from accel.testing.worker import Job, by_reference, load, serve

Result = TypeVar("Result")

# Imported once, in the process that ranks are forked from. accel comes first to keep vendors from
# auto-loading, and building any torch optimizer would load the compiler in every rank.
_PRELOADED = ["accel.testing.fork_server", "torch", "torch._dynamo", "torch.distributed.fsdp"]
# For the other ranks to write their errors or stacks, once one has failed.
_GRACE_SECONDS = 0.3


class RankError(AccelError):
    """A rank of `run_ranks` raised, died or ran out of time. The message holds its traceback.

    Example:
        ```python
        with pytest.raises(RankError, match="ZeroDivisionError"):
            run_ranks(operator.truediv, 2, 1, 0)
        ```
    """


def run_ranks(
    function: Callable[..., Result],
    world_size: int,
    *args: object,
    backend: str = "cpu",
    timeout: float = 300.0,
    join: bool = True,
) -> list[Result]:
    """Call `function(*args)` on `world_size` ranks and return their results in rank order.

    Each rank is a process with this one's environment and working folder, torchrun's variables and one
    thread. Arguments and results are pickled, and tensors come back on the host.

    Args:
        function: A function that is defined at the top level of a file.
        world_size: The number of ranks.
        *args: The arguments that every rank passes to `function`.
        backend: The backend that each rank selects.
        timeout: Seconds after which the ranks are ended, and their stacks are reported.
        join: Whether each rank sets its device and joins the process group before the call.

    Raises:
        RankError: A rank raised, died or ran out of time.

    Example:
        ```python
        from torch.distributed import get_rank

        from accel.testing import run_ranks

        assert run_ranks(get_rank, 2) == [0, 1]
        ```
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise SettingsError(f"run_ranks needs a world size of 1 or more, not {world_size!r}.")
    try:
        call, files = by_reference((function, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingsError(
            f"run_ranks cannot send this call to another process ({error}). Define the function, and any "
            "class among its arguments, at the top level of a file."
        ) from error
    context = _context(backend)
    with tempfile.TemporaryDirectory(prefix="accel-ranks-") as scratch:
        folder = Path(scratch)
        job = Job(call, files, _environment(world_size, backend), join, folder)
        ranks = [context.Process(target=serve, args=(job, rank)) for rank in range(world_size)]
        try:
            for process in ranks:
                process.start()
            failure = _first_failure(ranks, job, timeout)
        finally:
            _end(ranks)
            for rank in range(world_size):
                sys.stdout.write(_read(job.file(rank, "out")))
                sys.stderr.write(_read(job.file(rank, "err")))
        if failure:
            raise RankError(failure)
        return [load(job.file(rank, "result").read_bytes()) for rank in range(world_size)]


def _context(backend: str) -> Any:
    # The server has imported the installed torch, and with it any real card's driver.
    simulator = selected_simulator(backend)
    needs_fresh_torch = simulator and (has_device_files() or startup.driver(simulator).fetched_torch())
    if needs_fresh_torch or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _environment(world_size: int, backend: str) -> dict[str, str]:
    return {
        **loopback_variables(),
        **os.environ,
        **local_job_variables(world_size),
        "ACCEL_BACKEND": backend,
        "OMP_NUM_THREADS": "1",
    }


def _first_failure(ranks: list[BaseProcess], job: Job, timeout: float) -> str | None:
    deadline = time.monotonic() + timeout
    running = {process.sentinel: process for process in ranks}
    while running:
        ended = wait(list(running), max(0.0, deadline - time.monotonic()))
        if not ended:
            return _describe_hang(ranks, job, timeout)
        for sentinel in [sentinel for sentinel in running if sentinel in ended]:
            running.pop(sentinel).join()
        gone = [rank for rank, process in enumerate(ranks) if process.exitcode is not None]
        if not all(job.file(rank, "result").exists() for rank in gone):
            wait(list(running), _GRACE_SECONDS if running else 0)
            break
    failed = [rank for rank, process in enumerate(ranks) if process.exitcode]
    # One rank's end breaks the others' collectives, so a silent death or the earliest error is the cause.
    errors = [(path, rank) for rank in range(len(ranks)) if (path := job.file(rank, "error")).exists()]
    for rank, process in enumerate(ranks):
        if process.exitcode is not None and not job.has_answered(rank):
            said = _read(job.file(rank, "err"))[-4000:]
            return f"Rank {rank} of {len(ranks)} died with exit code {process.exitcode}.\n{said}"
    if errors:
        (_, trace), rank = min((load(path.read_bytes()), rank) for path, rank in errors)
        return f"Rank {rank} of {len(ranks)} failed:\n{trace}"
    return f"Rank {failed[0]} of {len(ranks)} crashed while shutting down." if failed else None


def _describe_hang(ranks: list[BaseProcess], job: Job, timeout: float) -> str:
    stuck = [rank for rank, process in enumerate(ranks) if process.is_alive()]
    for rank in stuck:
        job.ask_for_stack(ranks[rank].pid)
    time.sleep(_GRACE_SECONDS)
    stacks = "".join(f"\nRank {rank}: {_read(job.file(rank, 'stack'))}" for rank in stuck)
    return f"Ranks {stuck} of {len(ranks)} were still running after {timeout:g} s.{stacks}"


def _end(ranks: list[BaseProcess]) -> None:
    for process in filter(BaseProcess.is_alive, ranks):
        assert process.pid
        kill_descendants(process.pid)
        process.kill()
        process.join()


def _read(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.exists() else ""
