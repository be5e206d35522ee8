"""This process's place in a job, read from whichever launcher started it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from accel.errors import SettingsError

# Per launcher, the variables for rank, world size, local rank and local world size.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def current_ranks() -> Ranks:
    """From the launcher's variables, or from a process group that the script set up by itself."""
    ranks = ranks_from(os.environ)
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
        if (rank, world_size) != (ranks.rank, ranks.world_size):
            return Ranks(rank, world_size, rank, world_size)
    return ranks


def ranks_from(environment: Mapping[str, str]) -> Ranks:
    for rank_key, world_key, local_key, local_world_key in _LAUNCHERS:
        if rank_key == "SLURM_PROCID":
            world_key = slurm_size_variable(environment)
        if rank_key not in environment or world_key not in environment:
            continue
        # A batch script has Slurm's variables too, but it is one process: only srun starts a step.
        if (
            rank_key == "SLURM_PROCID"
            and "SLURM_JOB_ID" in environment
            and "SLURM_STEP_ID" not in environment
        ):
            continue
        rank, world_size = _number(environment, rank_key), _number(environment, world_key)
        if rank >= world_size:
            raise SettingsError(
                f"{rank_key}={rank} is outside {world_key}={world_size}. Ranks count from 0; "
                "unset both to run one process."
            )
        local_key = _first_set(environment, local_key, "SLURM_LOCALID") or rank_key
        local_size_keys = [local_world_key, "LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"]
        local_size_keys += ["SLURM_NTASKS_PER_NODE"] if rank_key == "SLURM_PROCID" else []
        local_size = _tasks_on_this_node(environment, _first_set(environment, *local_size_keys) or world_key)
        return Ranks(rank, world_size, _number(environment, local_key), min(local_size, world_size))
    return Ranks()


def slurm_size_variable(environment: Mapping[str, str]) -> str:
    """SLURM_NTASKS may describe the allocation: the shell of `salloc -n 8` is a step of one task."""
    return _first_set(environment, "SLURM_STEP_NUM_TASKS") or "SLURM_NTASKS"


def _tasks_on_this_node(environment: Mapping[str, str], key: str) -> int:
    """Slurm writes two nodes of four tasks and one of three as "4(x2),3"."""
    node = _number(environment, "SLURM_NODEID") if "SLURM_NODEID" in environment else 0
    for tasks, repeats in re.findall(r"(?:^|,)(\d{1,9})(?:\(x(\d{1,9})\))?(?=,|$)", environment[key]):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return _number(environment, key)


def _first_set(environment: Mapping[str, str], *keys: str) -> str | None:
    return next((key for key in keys if key in environment), None)


def _number(environment: Mapping[str, str], key: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,9})([(,].*)?\s*", environment[key])
    if not match:
        raise SettingsError(f"{key}={environment[key]!r} is not a whole number. Correct it or unset it.")
    return int(match[1])
