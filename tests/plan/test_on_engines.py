"""Plans held against the real engines."""

import shutil
from importlib.util import find_spec

import pytest
import torch

import accel
from accel.testing import run_ranks
from benchmarks import memory_estimate
from tests.conftest import unavailable

DROPPED = ("bing_bert_lamb_seq128.json", "bing_bert_onebit_adam.json")


def train_under(files, **settings):
    """For each DeepSpeed config, its engine and the losses of six steps on one batch."""
    rows = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    runs = []
    for file in files:
        engine = accel.prepare(
            lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)),
            deepspeed_config=file,
            backend="cpu",
            batch=16,
            micro_batch=2,
            steps=6,
            lr=0.01,
            initial_loss_scale=8,
            **settings,
        )
        losses = [
            float(
                engine.train_step(engine.shard(rows), lambda model, x: (model(x).float() - 1).square().mean())
            )
            for _ in range(6)
        ]
        runs.append((engine.plan.engine, engine.plan.precision, losses))
    return runs


def test_published_configs_give_one_curve_on_any_engine(shared_data):
    if find_spec("deepspeed") is None:
        unavailable("needs DeepSpeed")
    files = [
        file
        for file in sorted((shared_data / "deepspeed-configs").glob("*.json"))
        if file.name not in DROPPED
    ]
    alone = train_under(files, engine="single")
    spread = run_ranks(train_under, 2, files)[0]
    assert {"deepspeed", "ddp"} <= {engine for engine, _, _ in spread}
    for file, (_, _, expected), (_, precision, losses) in zip(files, alone, spread, strict=True):
        assert losses == pytest.approx(expected, rel=1e-4 if precision == "fp32" else 2e-2), file.name
        assert losses[-1] < 0.95 * losses[0], file.name


def test_the_estimate_is_within_a_tenth_of_the_measured_peak(tmp_path):
    if shutil.which("c++") is None:
        unavailable("needs c++ for the counting allocator")
    runs = [
        (2, "gpt2", "vocab", {"engine": "ddp"}),
        (2, "internlm", "mixed", {"engine": "fsdp", "checkpoint_activations": True}),
        (2, "bert", "long", {"pipeline": 2, "accumulation": 2}),
    ]
    by_rank = run_ranks(memory_estimate.measure_all, 2, memory_estimate.compile_allocator(tmp_path), runs)
    for run, *results in zip(runs, *by_rank, strict=True):
        estimate, measured = max(results)
        assert estimate == pytest.approx(measured, rel=0.1), run
