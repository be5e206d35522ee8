import os
import re
import time
from dataclasses import dataclass

import psutil
import pytest
import torch
import torch.distributed as dist

import accel
from accel.errors import SettingsError
from accel.testing import RankError, run_ranks


@dataclass
class Seen:
    total: torch.Tensor
    backend: str
    note: str
    folder: str
    threads: int


def sum_over_ranks(offset):
    hw = accel.get_accelerator()
    total = torch.tensor([float(dist.get_rank() + offset)], device=hw.device)
    dist.all_reduce(total)
    print(f"hello from {os.environ['LOCAL_RANK']}")
    return Seen(total, hw.name, os.environ["NOTE"], os.getcwd(), torch.get_num_threads())


def test_ranks_share_a_group_and_start_from_the_callers_state(
    accelerator, on_ranks, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("NOTE", tmp_path.name)
    monkeypatch.chdir(tmp_path)
    results = on_ranks(sum_over_ranks, 2, 10)
    assert results == [Seen(torch.tensor([21.0]), accelerator.name, tmp_path.name, str(tmp_path), 1)] * 2
    assert re.findall("hello from .", capsys.readouterr().out) == ["hello from 0", "hello from 1"]


def rank_and_group():
    return os.environ["RANK"], dist.is_initialized()


def test_results_are_in_rank_order_and_joining_is_optional():
    assert run_ranks(rank_and_group, 3, join=False) == [("0", False), ("1", False), ("2", False)]


def misbehave(how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("the real cause")
        if how == "hang":
            time.sleep(600)
        os._exit({"die": 7, "vanish": 0}[how])
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)Rank 1 of 2 failed.*in misbehave.*ValueError: the real cause"),
        ("die", "Rank 1 of 2 died with exit code 7"),
        ("vanish", "Rank 1 of 2 died with exit code 0"),
        ("hang", r"(?s)Ranks \[0, 1\] of 2 were still running after 15 s.*Rank 1.*in misbehave"),
    ],
)
def test_the_first_cause_is_shown_and_no_process_is_left(how, message, tmp_path):
    with pytest.raises(RankError, match=message):
        run_ranks(misbehave, 2, how, tmp_path, timeout=15 if how == "hang" else 120)
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False, False]


def test_a_missing_backend_is_an_error():
    with pytest.raises(RankError, match="Unknown backend 'tpu'"):
        run_ranks(rank_and_group, 1, backend="tpu")


def test_calls_that_cannot_work_are_refused():
    with pytest.raises(SettingsError, match="top level of a file"):
        run_ranks(lambda: 1, 2)
    with pytest.raises(SettingsError, match="1 or more"):
        run_ranks(rank_and_group, 0)
