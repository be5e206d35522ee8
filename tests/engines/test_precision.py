"""Half precisions: masters, loss scale and overflow."""

import math

import pytest
import torch
from torch import nn

import accel
from tests.engines.launching import on_each_rank
from tests.engines.reference import ENGINES, RECIPE, Net, plain_loop, seeded, token_loss, train

HALVES = ["bf16", "fp16", "fp16-master"]


def tail(losses):
    return sum(losses[-10:]) / 10


def noisy_batch(step):
    """A third of the labels are noise, so that the loss settles well above 0."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(37, (6, 9), generator=generator)
    noise = torch.randint(37, ids.shape, generator=generator)
    return {
        "input_ids": ids,
        "labels": torch.where(torch.rand(ids.shape, generator=generator) < 1 / 3, noise, ids),
    }


@pytest.mark.parametrize("precision", HALVES)
def test_half_precision_ends_near_fp32(backend, precision):
    expected, _ = plain_loop(seeded(), 200, batch_at=noisy_batch)
    engine = accel.prepare(Net, **{**RECIPE, "precision": precision})
    losses, _ = train(engine, 200, batch_at=noisy_batch)
    assert losses != expected
    assert losses[-1] == pytest.approx(expected[-1], rel=0.02)
    assert tail(losses) == pytest.approx(tail(expected), rel=0.02)


def overflow_on_last_rank(precision, engine_name):
    settings = {**RECIPE, "precision": precision, "warmup": 10, "initial_loss_scale": 256}
    engine = accel.prepare(Net, **settings, **ENGINES.get(engine_name, {}))
    train(engine, 2)
    before = engine.state_dict()
    blow_up = math.inf if engine.rank == engine.world_size - 1 else 1
    train(engine, 3, lambda model, batch: token_loss(model, batch) * blow_up)
    skipped, unchanged = (
        engine.last_step,
        all(map(torch.equal, before.values(), engine.state_dict().values())),
    )
    train(engine, 4)
    after = engine.last_step
    losses, _ = train(engine, 6)
    return skipped.skipped, unchanged, (skipped.lr, after.lr), (skipped.loss_scale, after.loss_scale), losses


def check_recovery(result, scales):
    skipped, unchanged, rates, got_scales, losses = result
    assert skipped and unchanged
    assert rates == pytest.approx((3e-3, 3e-3))
    assert got_scales == scales
    assert all(map(math.isfinite, losses))


OVERFLOWS = [(precision, engine) for precision in HALVES for engine in ("ddp", "fsdp")] + [
    ("bf16", engine) for engine in ("zero0", "zero1", "zero2", "zero3", "zero3-offload")
]


def on_a_device(cases, backend):
    """DeepSpeed takes fp16 on every device, but only on some processors."""
    fp16 = [("fp16", name) for name in ENGINES if name.startswith("zero")]
    return cases if backend == "cpu" else cases + fp16


def half_precision_result(function, world_size, cases, case, backend):
    if case not in on_a_device(cases, backend):
        pytest.skip("DeepSpeed's fp16 is tested on devices")
    return on_each_rank(function, world_size, on_a_device(cases, backend), case, backend)


@pytest.mark.parametrize("case", on_a_device(OVERFLOWS, None), ids="-".join)
def test_an_overflow_on_one_rank_skips_the_step_on_all(backend, case):
    for result in half_precision_result(overflow_on_last_rank, 2, OVERFLOWS, case, backend):
        check_recovery(result, (None, None) if case[0] == "bf16" else (256, 128))


@pytest.mark.parametrize("precision", HALVES)
def test_an_overflow_is_skipped_and_logged(accelerator, precision, caplog):
    check_recovery(
        overflow_on_last_rank(precision, "single"), (None, None) if precision == "bf16" else (256, 128)
    )
    assert "Step 3 is skipped" in caplog.text


def half_curve(precision, engine_name):
    settings = {**RECIPE, "precision": precision, "initial_loss_scale": 256, "micro_batch": 2}
    engine = accel.prepare(Net, **settings, **ENGINES[engine_name])
    return engine.state_dict()["tokens.weight"], train(engine, 10)[0]


HALF_ENGINES = [*OVERFLOWS, ("bf16", "zero2-offload"), ("fp16-master", "ddp-delayed")]


@pytest.mark.parametrize("case", on_a_device(HALF_ENGINES, None), ids="-".join)
@pytest.mark.parametrize("world_size", [1, 2])
def test_every_engine_keeps_exact_masters_in_half_precision(backend, world_size, case):
    start, losses = half_precision_result(half_curve, world_size, HALF_ENGINES, case, backend)[0]
    assert torch.equal(start, seeded().tokens.weight)
    assert losses == pytest.approx(plain_loop(seeded(), 10)[0], rel=0.02)


def batch_norm_curves():
    def build():
        return nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 1, 1))

    rows = torch.randn(8, 2, 3, generator=torch.Generator().manual_seed(0))
    results = []
    for name in ("ddp", "fsdp", "zero2", "zero3"):
        engine = accel.prepare(build, precision="bf16", lr=0.03, **ENGINES[name])
        for _ in range(4):
            loss = engine.train_step(engine.shard(rows), lambda model, x: (model(x) - 1).square().mean())
        results.append({**engine.state_dict(), "loss": loss})
    return [{key: result[key] for key in ("1.bias", "1.running_var", "loss")} for result in results]


def test_batch_norm_runs_on_half_shards_with_fp32_statistics(backend, on_ranks):
    expected, *sharded = on_ranks(batch_norm_curves, 2)[0]
    torch.testing.assert_close(sharded, [expected] * 3, rtol=0.02, atol=0.005)


@pytest.mark.parametrize("precision", HALVES)
def test_small_updates_are_not_rounded_away(accelerator, precision):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    engine = accel.prepare(
        model, optimizer=torch.optim.SGD, lr=1e-4, precision=precision, initial_loss_scale=8
    )
    for _ in range(100):
        engine.train_step(torch.ones(1, 1), lambda model, rows: model(rows).sum())
    assert engine.state_dict()["weight"].item() == pytest.approx(0.99, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "fp16-master"])
def test_a_model_already_cast_to_half_trains(accelerator, precision):
    engine = accel.prepare(seeded().half(), **{**RECIPE, "precision": precision}, initial_loss_scale=256)
    assert train(engine, 10)[0] == pytest.approx(plain_loop(seeded(), 10)[0], rel=0.02)


def test_the_scale_grows_after_a_window_and_stops_at_its_floor():
    settings = {
        "initial_loss_scale": 4,
        "min_loss_scale": 2,
        "loss_scale_window": 2,
        "loss_scale_hysteresis": 2,
    }
    engine = accel.prepare(nn.Linear(1, 1), precision="fp16", backend="cpu", **settings)
    scales = []
    for value in [1, 1, *[math.inf] * 5, 1]:
        engine.train_step(torch.full((1, 1), float(value)), lambda model, rows: model(rows).sum())
        scales.append(engine.last_step.loss_scale)
    assert scales == [4, 4, 8, 8, 4, 2, 2, 2]


@pytest.mark.parametrize("precision", HALVES)
def test_an_own_loop_computes_in_half_and_gets_fp32_back(accelerator, precision):
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    engine = accel.prepare(model, precision=precision, initial_loss_scale=8)
    inner = []
    model[1].register_forward_hook(lambda module, args, output: inner.append(output.dtype))
    output = model(torch.randn(5, 4).to(accelerator.device))
    engine.backward(output.square().mean())
    engine.step()
    assert inner == [torch.bfloat16 if precision == "bf16" else torch.float16]
    assert output.dtype == torch.float32 and not engine.last_step.skipped
