import os
import re

import pytest
import torch
import torch.distributed as dist

import accel
from accel.backends.ranks import Ranks, current_ranks, ranks_from
from accel.backends.reporting import format_bytes
from accel.errors import SettingsError
from accel.testing import run_ranks


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", Ranks(0, 1, 0, 1)),
        ("RANK=3", Ranks(0, 1, 0, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", Ranks(5, 8, 1, 4)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4", Ranks(5, 8, 1, 4)),
        ("RANK=1 WORLD_SIZE=2", Ranks(1, 2, 1, 2)),
        (
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
            "OMPI_COMM_WORLD_LOCAL_SIZE=2",
            Ranks(3, 4, 1, 2),
        ),
        ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", Ranks(2, 4, 0, 2)),
        (
            "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_NTASKS=8 SLURM_LOCALID=2 "
            "SLURM_STEP_TASKS_PER_NODE=4(x2)",
            Ranks(6, 8, 2, 4),
        ),
        ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8", Ranks(0, 1, 0, 1)),
        # The shell of `salloc -n 8 --ntasks-per-node 8`, and `srun -n 2` in it.
        (
            "SLURM_JOB_ID=9 SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 "
            "SLURM_NTASKS_PER_NODE=8 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1",
            Ranks(0, 1, 0, 1),
        ),
        (
            "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=2 "
            "SLURM_NTASKS_PER_NODE=8 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2",
            Ranks(1, 2, 1, 2),
        ),
        (
            "SLURM_PROCID=10 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=2 SLURM_NODEID=2 "
            "SLURM_STEP_TASKS_PER_NODE=4(x2),3",
            Ranks(10, 11, 2, 3),
        ),
        (
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 SLURM_PROCID=1 SLURM_NTASKS=2",
            Ranks(3, 4, 1, 2),
        ),
    ],
)
def test_each_launchers_variables(environment, expected):
    assert ranks_from(variables(environment)) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is outside WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE='two' is not a whole number"),
        ("RANK=-1 WORLD_SIZE=2", "RANK='-1' is not a whole number"),
    ],
)
def test_nonsense_is_refused_by_name(environment, message):
    with pytest.raises(SettingsError, match=message):
        ranks_from(variables(environment))


def join_without_a_launcher():
    rank = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"]
    dist.init_process_group("gloo", rank=rank, world_size=2)
    accel.print_rank_0("from rank", rank, sep=" #")
    return current_ranks()


def test_a_group_that_the_script_made_itself_counts(capsys):
    assert run_ranks(join_without_a_launcher, 2, join=False) == [Ranks(0, 2, 0, 2), Ranks(1, 2, 1, 2)]
    assert capsys.readouterr().out == "from rank #0\n"


def test_memory_usage_is_printed_by_the_first_rank_only(accelerator, capsys, monkeypatch):
    held = torch.ones(2**18, device=accelerator.device)
    accel.see_memory_usage("after the load")
    shape = (
        rf"after the load: [\d.]+ [MG]B in use, peak [\d.]+ [MG]B, of [\d.]+ [GT]B on {held.device} \(.+\)\n"
    )
    assert re.fullmatch(shape, capsys.readouterr().out)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    accel.see_memory_usage("after the load")
    assert capsys.readouterr().out == ""


def test_sizes_are_in_powers_of_1000():
    assert [format_bytes(size) for size in (0, 999, 1500, 2**30)] == ["0 B", "999 B", "1.5 kB", "1.1 GB"]
