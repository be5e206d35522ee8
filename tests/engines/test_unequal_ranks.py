"""Jobs whose ranks do not all see the same hardware."""

import json
import os
from pathlib import Path

import pytest
import torch

import accel
from accel.backends import deepspeed
from accel.errors import BackendError
from accel.launchers.cli import main
from accel.testing import run_ranks
from tests.cli.support import TINY


def plan_with_less_memory_on_the_last_rank(folder):
    hw = accel.get_accelerator()
    if os.environ["RANK"] == "1":
        hw.total_memory = lambda: 8 * 10**9
    own = accel.prepare(torch.nn.Linear(4, 4)).plan.to_json()
    code = main(["train", *TINY, "--data", __file__, "--steps", "1", "--out", folder])
    return own, code, json.loads(Path(folder, "plan.json").read_text())


def test_every_rank_plans_for_the_one_with_least_memory(tmp_path):
    first, second = run_ranks(plan_with_less_memory_on_the_last_rank, 2, str(tmp_path / "run"))
    assert first == second
    prepared, code, trained = first
    assert code == 0
    assert prepared["memory"]["capacity"] == trained["memory"]["capacity"] == 4 * 10**9


def prepare_on_another_backend_than_rank_0():
    if os.environ["RANK"] == "1":
        hw = accel.get_accelerator()
        # A group of this kind would wait for the other rank's half of it.
        hw.name, hw.process_group_backend = "other", lambda: "cpu:gloo,xpu:gloo"
    with pytest.raises(BackendError) as refusal:
        accel.prepare(torch.nn.Linear(4, 4))
    return str(refusal.value)


@pytest.mark.parametrize("script_joined", [False, True])
def test_ranks_on_different_backends_are_refused_on_every_rank(script_joined):
    first, second = run_ranks(prepare_on_another_backend_than_rank_0, 2, join=script_joined)
    assert first == second and "has cpu, and rank 1" in first and "has other" in first


def device_that_deepspeed_takes():
    """As under `srun --gpus-per-task=1`, where each task's only device has index 0."""
    hw, taken = accel.get_accelerator(), set()
    hw.device_name = lambda index=None: "cpu:0"
    os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]
    theirs = deepspeed.load("cpu").get_accelerator()
    theirs.device_name = lambda index=None: taken.add(int(index or 0)) or "cpu"
    engine = accel.prepare(torch.nn.Linear(4, 1), engine="deepspeed", zero=3, precision="fp32")
    for _ in range(2):
        engine.train_step(torch.ones(2, 4), lambda model, x: model(x).mean())
    return taken


def test_deepspeed_is_given_the_devices_index_and_not_the_local_rank():
    assert run_ranks(device_that_deepspeed_takes, 2) == [{0}, {0}]
