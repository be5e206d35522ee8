"""What reaches a device, counted: the necessary work, little memory, and no wait for the host."""

import copy
import dataclasses
import gc
import logging

import pytest
import torch
from torch import nn

import accel
from accel import Mask
from accel.data.batches import to_device
from accel.simulators.counting import counting
from accel.testing import run_ranks
from benchmarks.counts.measure import measure
from benchmarks.speed.workloads import WORKLOADS
from tests.models.tiny import batch_for, tiny


def call(model, batch):
    return model(**batch)


def test_the_counter_sees_each_kind_of_work(real):
    a = torch.ones(8, 16).to(real.device)
    with counting(real) as counts:
        product = a @ a.t()
    assert (counts.matmul_flops, counts.launches, counts.host_waits) == (2 * 8 * 16 * 8, 1, 0)
    assert counts.bytes_moved == 2 * a.nbytes + product.nbytes
    for wait in (
        lambda: a.sum().item(),
        a.cpu,
        a.nonzero,
        lambda: a[a > 0],
        lambda: torch.ones(2).to(real.device),
        lambda: torch.tensor([1.0], device=real.device),
        real.synchronize,
    ):
        with counting(real) as counts:
            wait()
        assert counts.host_waits == 1, counts.waits


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("bert", "multitask", {"precision": "fp32"}),
        ("bert", "mlm", {"precision": "bf16", "engine": "fsdp"}),
        ("internlm", "lm", {"precision": "bf16", "warmup": 4}),
        ("neox", "lm", {"precision": "fp32", "engine": "fsdp", "accumulation": 2}),
        ("gpt2", "classify", {"precision": "fp32", "optimizer": "lamb"}),
    ],
)
def test_the_host_never_waits_in_a_step(hw, family, task, settings):
    if settings.get("engine") in hw.capabilities.unsupported_engines:
        pytest.skip(hw.capabilities.unsupported_engines[settings["engine"]])
    engine, batch = accel.prepare(tiny(family, task=task), clip=1.0, **settings), batch_for(task)
    engine.ema()
    already_there = {name: tensor.to(hw.device) for name, tensor in batch.items()}
    with counting(hw) as counts:
        for rows in (batch, batch, already_there):
            engine.train_step(rows, call)
    assert counts.launches > 100
    assert not counts.waits


@pytest.mark.parametrize("known", [True, False], ids=["moved by accel", "made on the device"])
def test_attention_over_documents_takes_little_memory_that_grows_linearly(real, known):
    def peak(tokens):
        ids = to_device(torch.arange(tokens)[None] // 128, real.device)
        q = torch.ones(1, 1, tokens, 16, dtype=torch.float16, device=real.device, requires_grad=True)
        # What an earlier test left would otherwise be freed during the measurement.
        while gc.collect():
            pass
        before = real.memory_allocated()
        real.reset_peak_memory()
        with counting(real) as counts:
            real.attention(
                q, q, q, Mask.causal() & Mask.documents(ids if known else ids + 0)
            ).sum().backward()
        assert not counts.waits
        return real.max_memory_allocated() - before

    first, half, whole = peak(2048), peak(4096), peak(8192)
    assert max(first, whole) < 16 * 2**20
    assert whole < 2.2 * half


def waits_of_each_rank():
    hw, waits = accel.get_accelerator(), []
    users = nn.Sequential(nn.Embedding(53, 8), nn.Linear(8, 8), nn.Linear(8, 1))
    for precision in ("fp32", "bf16"):
        for model, loss_fn in ((tiny("internlm"), call), (copy.deepcopy(users), mean_output)):
            engine = accel.prepare(model, engine="fsdp", precision=precision, clip=1.0)
            engine.train_step(engine.shard(batch_for("lm")), loss_fn)
            with counting(hw) as counts:
                engine.train_step(engine.shard(batch_for("lm")), loss_fn)
            waits.append(dict(counts.waits))
    return waits


def mean_output(model, batch):
    return model(batch["input_ids"]).mean()


def test_no_rank_of_fsdp_waits(real):
    assert run_ranks(waits_of_each_rank, 2, backend=real.name) == [[{}] * 4] * 2


def test_a_loader_moves_large_batches_without_a_wait(real):
    engine = accel.prepare(nn.Linear(2**17, 1))
    samples = torch.arange(6.0)[:, None].repeat(1, 2**17)
    with counting(real) as counts:
        batches = list(engine.loader(samples, 4, shuffle=False, device=real.device))
    assert not counts.waits
    assert torch.equal(torch.cat(batches).cpu(), samples)


@pytest.mark.parametrize(
    ("workload", "contestant"),
    [("bert", "accel_train"), ("vocab", "accel_train"), ("finetune", "accel_fused")],
)
def test_a_step_does_the_necessary_matmuls_in_little_memory(real, workload, contestant):
    if (real.name, workload) == ("sim-npu", "vocab"):
        pytest.skip("its one target is the peak on sim-cuda")
    ours = measure(real.name, workload, contestant, "fp32")
    assert 1 <= ours.matmul_flops / WORKLOADS[workload].necessary_flops() <= 1.15
    assert not ours.host_waits
    if real.name == "sim-cuda" and workload != "bert":
        assert ours.peak_bytes <= 0.6 * measure(real.name, workload, "accelerate", "fp32").peak_bytes


class Late:
    """An event of a device that is still busy, until the host waits for it."""

    waits = 0

    def __init__(self):
        self.reached = False

    def query(self):
        return self.reached

    def synchronize(self):
        self.reached = True
        Late.waits += 1


def with_scheduler(optimizer):
    return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


SKIPPING = {
    "default": lambda model: {"lr": 0.1, "weight_decay": 0.1},
    "schedule": lambda model: {"lr": 0.1, "warmup": 4},
    "multi-tensor": lambda model: {"lr": 0.1, "weight_decay": 0.1, "optimizer_kernel": "multi-tensor"},
    "adam": lambda model: {"lr": 0.1, "weight_decay": 0.1, "optimizer": "adam"},
    "lamb": lambda model: {"lr": 0.1, "weight_decay": 0.1, "optimizer": "lamb"},
    "bert-adam": lambda model: {"lr": 0.1, "optimizer": "bert-adam"},
    "script's adamw": lambda model: with_scheduler(torch.optim.AdamW(model.parameters(), 0.1)),
    "script's sgd": lambda model: with_scheduler(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)),
}


@pytest.mark.parametrize("case", SKIPPING)
def test_a_step_that_the_device_skips_leaves_no_trace(hw, monkeypatch, caplog, tmp_path, case):
    """The host hears of each skip late. The reference never sees the bad batches, and runs on the CPU."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    good, bad = list(torch.randn(4, 6, 4)), torch.full((6, 4), torch.nan)

    def train(backend, batches):
        own = copy.deepcopy(model)
        engine = accel.prepare(own, backend=backend, precision="fp32", clip=0.5, **SKIPPING[case](own))
        average, reports = engine.ema(0.5), []
        for batch in batches:
            engine.train_step(batch, lambda model, rows: model(rows).square().mean())
            reports.append(engine.last_step)
        return engine, average, reports

    expected, expected_average, expected_reports = train("cpu", good)
    monkeypatch.setattr(hw, "event", Late)
    monkeypatch.setattr(Late, "waits", 0)
    with caplog.at_level(logging.WARNING, "accel"):
        engine, average, reports = train(hw.name, [bad, good[0], good[1], bad, bad, good[2], good[3], bad])
        # Only a schedule, or a count of steps on the host, needs the step before it.
        assert case != "default" or Late.waits == 0
        engine.save(tmp_path / "saved")
    assert [report.skipped for report in reports] == [True, False, False, True, True, False, False, True]
    assert dataclasses.asdict(reports[0]).keys() == {"lr", "grad_norm", "skipped", "loss_scale"}
    assert [report.lr for report in reports if not report.skipped] == [one.lr for one in expected_reports]
    assert [record.args[0] for record in caplog.records if "is skipped" in record.msg] == [1, 4, 5, 8]
    assert engine.optimizer.param_groups[0]["lr"] == expected.optimizer.param_groups[0]["lr"]
    assert {int(state.get("step", 4)) for state in engine.optimizer.state.values()} == {4}
    for actual, wanted in ((engine, expected), (average, expected_average)):
        actual, wanted = actual.state_dict(), wanted.state_dict()
        del actual["1.num_batches_tracked"], wanted["1.num_batches_tracked"]
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-5)
