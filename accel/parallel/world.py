"""The job's processes: joining them, and exchanging host values without waiting for a device."""

import atexit
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.host import usable_cores
from accel.backends.network import choose_interface, exchange
from accel.backends.ranks import Ranks, current_ranks
from accel.errors import AccelError, BackendError, SettingsError
from accel.parallel.peers import Peers
from accel.plan.machine import Machine, describe
from accel.plan.weakest import weakest
from accel.torch_internals import destroy_process_groups, job_store

T = TypeVar("T")

_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def join(hw: Accelerator, even_alone: bool = False) -> Ranks:
    """Take this rank's device and join the job. Some engines need a process group even for one process."""
    ranks = current_ranks()
    if ranks.world_size > 1 and not hw.capabilities.shared_device:
        # A scheduler may show each task only its own device.
        hw.set_device(0 if hw.device_count() == 1 else ranks.local_rank)
    elif ranks.world_size > 1:
        hw.set_device(ranks.local_rank % hw.device_count())
    if dist.is_initialized() or (ranks.world_size == 1 and not even_alone):
        return ranks
    if ranks.world_size == 1:
        dist.init_process_group(hw.process_group_backend(), store=dist.HashStore(), rank=0, world_size=1)
    else:
        _complete_environment(ranks)
        store = _meet(hw, ranks)
        dist.init_process_group(
            hw.process_group_backend(), store=store, rank=ranks.rank, world_size=ranks.world_size
        )
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(_thread_share(ranks))
    atexit.unregister(_leave_at_exit)
    atexit.register(_leave_at_exit, hw.capabilities.shared_device)
    return ranks


def _meet(hw: Accelerator, ranks: Ranks) -> dist.Store:
    """The job's store, once the ranks have settled what would hang a process group or break it."""
    store, rank, size = next(dist.rendezvous("env://", ranks.rank, ranks.world_size))
    # torchrun may keep one store through a job's restarts.
    ours = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    _require_one_backend(exchange(ours, "backend", rank, size, (hw.name, socket.gethostname())))
    choose_interface(ours, rank, size, os.environ["MASTER_ADDR"])
    # The prefix that torch gives a store of its own making.
    return dist.PrefixStore("default_pg", store)


def _require_one_backend(places: Sequence[Sequence[str]]) -> None:
    """`places` has each rank's backend and host name."""
    first, first_host = places[0]
    for rank, (backend, host) in enumerate(places):
        if backend != first:
            raise BackendError(
                f"The ranks are on different backends: rank 0 on {first_host} has {first}, and rank {rank} "
                f"on {host} has {backend}. Run `accel doctor` on each machine to see why, or set "
                "ACCEL_BACKEND to a backend that they all have."
            )


def machine(backend: str | None) -> Machine:
    """The facts that every rank plans from. Collective."""
    gathered = gather_objects((describe(backend), socket.gethostname()))
    # A script may have made the process group itself.
    _require_one_backend([(own.backend, host) for own, host in gathered])
    return weakest([own for own, _ in gathered])


def _leave_at_exit(even_if_failed: bool) -> None:
    """A device's group waits for the other ranks, and a launcher ends those only once this one has gone."""
    if even_if_failed or not hasattr(sys, "last_value"):
        leave()
    # gloo's threads need the GIL to free the last collective's tensors, and abort the process if Python is
    # shutting down by then. They cannot be joined while an engine still refers to their group.
    time.sleep(0.1)


def leave() -> None:
    if dist.is_initialized():
        destroy_process_groups()


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def carries_host_tensors() -> bool:
    """Whether the job's process group does. A script may have set up only a device's backend."""
    return "gloo" in dist.get_backend_config()


def host_group() -> dist.ProcessGroup | None:
    """A group of all ranks that carries host tensors."""
    if carries_host_tensors():
        return dist.group.WORLD
    if dist.group.WORLD not in _host_groups:
        store = job_store()
        choose_interface(store, dist.get_rank(), size(), os.environ.get("MASTER_ADDR"))
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


def everyone() -> Peers:
    return Peers(range(size()), dist.get_rank(), dist.group.WORLD, host_group()) if size() > 1 else Peers()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """In place."""
    return everyone().sum(tensor)


def gather_numbers(*numbers: float) -> list[list[float]]:
    """Each rank's numbers, by rank."""
    return everyone().gather_numbers(*numbers)


def any_rank(flag: bool) -> bool:
    return any(row[0] for row in gather_numbers(flag))


def barrier() -> None:
    gather_numbers(0)


def gather_objects(value: T) -> list[T]:
    return everyone().gather_objects(value)


def broadcast_object(value: T, source: int = 0) -> T:
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box, src=source, group=host_group(), device=torch.device("cpu"))
    return box[0]


def together(work: Callable[[], T]) -> list[T]:
    """Run `work` on every rank and return all the results. One rank's AccelError is raised on all."""
    outcome: T | AccelError
    try:
        outcome = work()
    except AccelError as error:
        outcome = error
    results = []
    for gathered in gather_objects(outcome):
        if isinstance(gathered, AccelError):
            raise gathered
        results.append(gathered)
    return results


def _thread_share(ranks: Ranks) -> int:
    share = max(1, (os.cpu_count() or 1) // ranks.local_world_size)
    return min(share, usable_cores())


def _complete_environment(ranks: Ranks) -> None:
    """Fill in what srun and mpirun leave unsaid, under the names that torch and the engines read."""
    environment = os.environ
    if "MASTER_ADDR" not in environment:
        nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
        if ranks.local_world_size == ranks.world_size:
            environment["MASTER_ADDR"] = "127.0.0.1"
        elif nodes:
            environment["MASTER_ADDR"] = first_node(nodes)
        else:
            raise SettingsError(
                "This job spans several nodes, and its launcher does not say which holds rank 0. "
                "Set MASTER_ADDR to that node's name on every rank (mpirun -x MASTER_ADDR=...)."
            )
    job = environment.get("SLURM_JOB_ID", "")
    # Two jobs may share a node, so each takes a port of its own.
    environment.setdefault("MASTER_PORT", str(15000 + int(job) % 10000 if job.isdigit() else 29500))
    environment.setdefault("RANK", str(ranks.rank))
    environment.setdefault("WORLD_SIZE", str(ranks.world_size))
    environment.setdefault("LOCAL_RANK", str(ranks.local_rank))
    environment.setdefault("LOCAL_WORLD_SIZE", str(ranks.local_world_size))


def first_node(nodes: str) -> str:
    """The first name of a Slurm node list: "gpu07" for "gpu[07-09,12],login"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
