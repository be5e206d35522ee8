"""That the benchmark compares like with like and reads its records rightly. It times nothing here."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from accel.backends.cpu import CpuAccelerator
from benchmarks.speed import contestants
from benchmarks.speed.race import Record, race
from benchmarks.speed.report import render
from benchmarks.speed.workloads import Workload


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setenv("ACCEL_BACKEND", "cpu")
    monkeypatch.setattr(CpuAccelerator, "tune_process", lambda self: None)


def tiny(model, folder):
    workload = Workload(model, 2, 16, 2, batch=3, seq_len=24, vocabulary=40, turns=1, steps=1)
    if model == "llama":
        workload = replace(workload, kv_heads=1, mlp=24)
    return contestants.Setup(workload, "fp32", folder)


@pytest.mark.parametrize(
    ("model", "peer"),
    [
        *product(["gpt2", "bert", "llama"], ["plain_eager", "accelerate", "accel_fused"]),
        ("gpt2", "plain_prepared"),
        ("llama", "padding_free"),
    ],
)
def test_peers_train_the_same_run(model, peer, tmp_path):
    if not peer.startswith("plain"):
        pytest.importorskip("accelerate")
    ours, theirs = (
        contestants.accel_train(tiny(model, tmp_path)),
        getattr(contestants, peer)(tiny(model, tmp_path)),
    )
    torch.testing.assert_close([ours() for _ in range(4)], [theirs() for _ in range(4)], rtol=1e-5, atol=0)


def test_necessary_work_is_torchs_count_of_the_linear_layers_plus_visible_pairs(tmp_path):
    setup = tiny("gpt2", tmp_path)
    step = contestants.plain_eager(setup)
    with FlopCounterMode(display=False) as counter:
        step()
    counts = counter.get_flop_counts()["Global"]
    visible_pairs = 3 * int(torch.ones(24, 24).tril().sum())
    attention = 2 * visible_pairs * 2 * 16 * 6
    assert (
        setup.workload.necessary_flops()
        == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm] + attention
    )


def test_necessary_work_of_llama_is_what_the_fused_model_multiplies_plus_visible_pairs(tmp_path):
    pytest.importorskip("transformers")
    setup = tiny("llama", tmp_path)
    step = contestants.accel_fused(setup)
    with FlopCounterMode(display=False) as counter:
        step()
    counts = counter.get_flop_counts()["Global"]
    visible_pairs = sum(length * (length + 1) // 2 for length in (3, 14, 24))
    assert setup.workload.necessary_flops() == counts[torch.ops.aten.mm] + 2 * visible_pairs * 2 * 16 * 6


def test_contestant_that_fails_is_recorded_and_the_others_go_on():
    records = race(["plain_eager", "no_such_peer"], "small", "fp32", rounds=1, turns=2, steps=1)
    assert (len(records["plain_eager"].seconds), len(records["plain_eager"].losses)) == (2, 3)
    assert "has no attribute 'no_such_peer'" in records["no_such_peer"].error


def test_report_pairs_turns_and_marks_what_is_missed():
    records = {
        "accel_train": Record([1.0, 2.0, 4.0], [5.0, 4.0], 400_000_000),
        "accelerate": Record([1.7, 3.4, 6.8], [5.0, 4.0], 1_000_000_000),
        "plain_eager": Record([0.9, 1.8, 3.6], [5.0, math.nan], 1),
        "deepspeed": Record(error="not installed"),
        "matmul": Record([1.0]),
    }
    report = render({"vocab": records}, 1e11, "fp32")
    assert "| 1.8× | 1.70× (1.70 to 1.70) | **no** |" in report
    assert "| at most 50% | 40% | yes |" in report
    assert "| ahead | 0.90× (0.90 to 0.90): plain loop | **no** |" in report
    assert "| inf | **no** |" in report
    assert "`deepspeed` did not run: not installed" in report
