"""Our rates against DeepSpeed's own schedulers."""

import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.conftest import unavailable
from tests.plan.facts import plan

CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_momentum": False, "cycle_first_step_size": 7}


@pytest.fixture(scope="module")
def schedulers():
    if find_spec("deepspeed") is None:
        unavailable("needs DeepSpeed")
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        return import_module("deepspeed.runtime.lr_schedules")


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_num_steps": 1}),
        ("WarmupLR", {"warmup_num_steps": 9, "warmup_min_lr": 0.001, "warmup_max_lr": 0.5}),
        ("WarmupLR", {"warmup_num_steps": 9, "warmup_type": "linear"}),
        ("WarmupDecayLR", {"total_num_steps": 30, "warmup_num_steps": 5}),
        ("WarmupDecayLR", {"total_num_steps": 4, "warmup_num_steps": 9, "warmup_max_lr": 0.2}),
        ("WarmupDecayLR", {"total_num_steps": 30, "warmup_num_steps": 1, "warmup_min_lr": 1e-4}),
        ("WarmupCosineLR", {"total_num_steps": 30, "warmup_num_steps": 5}),
        ("WarmupCosineLR", {"total_num_steps": 5, "warmup_num_steps": 5, "warmup_type": "linear"}),
        (
            "WarmupCosineLR",
            {"total_num_steps": 30, "warmup_num_steps": 6, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1},
        ),
        ("OneCycle", CYCLE),
        ("OneCycle", CYCLE | {"cycle_second_step_size": 11, "decay_step_size": 3, "decay_lr_rate": 0.5}),
        ("OneCycle", CYCLE | {"cycle_first_stair_count": 3, "cycle_second_stair_count": 2}),
        ("OneCycle", CYCLE | {"cycle_second_step_size": 0}),
        ("LRRangeTest", {}),
        (
            "LRRangeTest",
            {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 2, "lr_range_test_staircase": True},
        ),
    ],
)
def test_each_update_has_deepspeeds_learning_rate(schedulers, kind, params):
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=0.03)
    theirs = getattr(schedulers, kind)(optimizer, **params)
    expected = []
    for _ in range(40):
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step()
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.03}},
        "scheduler": {"type": kind, "params": params},
    }
    ours = plan(deepspeed_config=config).schedule
    assert [ours.learning_rate(update) for update in range(1, 41)] == pytest.approx(
        expected, rel=1e-12, abs=1e-15
    )


def test_an_automatic_warm_up_of_zero_is_none():
    params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    made = plan(deepspeed_config={"scheduler": {"type": "WarmupDecayLR", "params": params}}, lr=1.0, steps=10)
    assert [made.schedule.learning_rate(update) for update in (1, 2, 7, 12)] == [1, 1, 0.5, 0]
