"""A script's own optimizer, scheduler and model mean on one process what they mean in plain PyTorch."""

import copy
import inspect
import json
import random

import numpy
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import accel

ROWS = torch.arange(24.0).view(8, 3).sin()
FP32 = {"precision": "fp32", "backend": "cpu"}


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def loss_of(model, rows):
    return (model(rows).float() - 1).square().mean()


def plain_step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model, ROWS).backward()
    optimizer.step()


def rates(engine, steps):
    seen = []
    for _ in range(steps):
        engine.train_step(ROWS, loss_of)
        seen.append(engine.last_step.lr)
    return seen


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp16-master"])
def test_an_optimizer_keeps_its_groups_and_state_in_every_precision(accelerator, precision):
    def start():
        model = net()
        groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.1)
        plain_step(model, optimizer)
        return model, optimizer

    (expected, plain), (model, optimizer) = start(), start()
    engine = accel.prepare(model, optimizer=optimizer, precision=precision, initial_loss_scale=64)
    for step in range(3):
        for own in (plain, optimizer):
            own.param_groups[1]["lr"] = 0.1 / (step + 1)
        plain_step(expected, plain)
        engine.train_step(ROWS, loss_of)
    assert isinstance(engine, accel.Engine) and engine.optimizer is optimizer
    tolerance = 1e-6 if precision == "fp32" else 3e-3
    torch.testing.assert_close(engine.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


def test_a_scheduler_on_a_factorys_optimizer_is_not_overwritten():
    made = []

    def factory(weights):
        optimizer = torch.optim.SGD(weights, lr=0.1)
        made.append(lr_scheduler.StepLR(optimizer, 1, 0.5))
        return optimizer

    engine, seen = accel.prepare(net(), optimizer=factory, **FP32), []
    for _ in range(3):
        seen += rates(engine, 1)
        made[0].step()
    assert seen == pytest.approx([0.1, 0.05, 0.025])


def test_a_factorys_rate_ends_at_min_lr():
    settings = {"schedule": "linear", "steps": 2, "min_lr": 1e-2, **FP32}
    engine = accel.prepare(net(), optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1), **settings)
    assert rates(engine, 3) == pytest.approx([0.1, 0.055, 0.01])


def test_the_schedule_scales_what_a_scheduler_or_the_script_writes():
    engine = accel.prepare(
        net(), lr=0.4, warmup=4, scheduler=lambda own: lr_scheduler.StepLR(own, 2, 0.5), **FP32
    )
    assert rates(engine, 3) == pytest.approx([0.1, 0.2, 0.15])
    engine.optimizer.param_groups[0]["lr"] = 0.01
    assert rates(engine, 1) == pytest.approx([0.01])


def test_transformers_scheduler_waits_for_a_skipped_step_and_resumes(tmp_path):
    from transformers import get_linear_schedule_with_warmup

    def start():
        model = net()
        scheduler = get_linear_schedule_with_warmup(torch.optim.AdamW(model.parameters(), 0.1), 2, 6)
        return accel.prepare(model, scheduler=scheduler, clip=1.0, **FP32)

    first, second = start(), start()
    seen = rates(first, 2)
    first.train_step(ROWS * torch.nan, loss_of)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert seen + rates(second, 3) == pytest.approx([0, 0.05, 0.1, 0.075, 0.05])


def test_a_rate_that_the_script_wrote_is_saved_and_rolled_back(tmp_path):
    engine = accel.prepare(net(), lr=0.1, **FP32)
    engine.save(tmp_path / "before")
    engine.optimizer.param_groups[0]["lr"] = 0.01
    engine.save(tmp_path / "after")
    for name, rate in (("before", 0.1), ("after", 0.01)):
        engine.load(tmp_path / name)
        assert rates(engine, 1) == [rate]


def stepped_twice(model, optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    engine = accel.prepare(model, optimizer=optimizer, scheduler=scheduler)
    for _ in range(2):
        engine.train_step(ROWS, loss_of)
        scheduler.step()


def stepped_directly(model, optimizer):
    engine = accel.prepare(model, optimizer=optimizer)
    engine.backward(loss_of(model, ROWS.to(engine.hw.device)))
    optimizer.step()


@pytest.mark.parametrize(
    ("misuse", "said"),
    [
        (stepped_twice, "Remove scheduler.step"),
        (
            lambda model, own: accel.prepare(model, optimizer=[own, torch.optim.Adam(model.parameters())]),
            "0.(weight|bias) is in two optimizers",
        ),
        (stepped_directly, r"engine\.step\(\)"),
        (lambda model, own: accel.prepare(net(), optimizer=own), "no parameter of the model"),
        (lambda model, own: accel.prepare(model, optimizer=torch.optim.LBFGS(model.parameters())), "LBFGS"),
        (
            lambda model, own: accel.prepare(model, optimizer=torch.optim.SparseAdam(model.parameters())),
            "dense",
        ),
        (
            lambda model, own: accel.prepare(model, optimizer="adam", scheduler=lr_scheduler.StepLR(own, 1)),
            "another",
        ),
        (
            lambda model, own: accel.prepare(model, lr=0.5, scheduler=lr_scheduler.StepLR(own, 1)),
            "leave lr out",
        ),
        (lambda model, own: accel.prepare(model, scheduler="cosine"), "pass schedule="),
    ],
)
def test_what_cannot_mean_the_same_is_refused(misuse, said):
    model = net()
    with pytest.raises(accel.AccelError, match=said):
        misuse(model, torch.optim.SGD(model.parameters(), 0.1))


class Normalised(torch.optim.SGD):
    """Looks like SGD, and divides each gradient by its norm."""

    def step(self, closure=None):
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            weight.grad /= weight.grad.norm()
        super().step()


@pytest.mark.parametrize(
    "kind", [Normalised, torch.optim.Adafactor, getattr(torch.optim, "Muon", Normalised)]
)
@pytest.mark.parametrize("as_factory", [False, True])
def test_an_optimizer_that_needs_whole_tensors_is_refused_on_shards(kind, as_factory):
    model = nn.Linear(3, 4, bias=False)
    with pytest.raises(accel.AccelError, match=f"{kind.__name__} needs whole tensors"):
        accel.prepare(
            model, optimizer=kind if as_factory else kind(model.parameters()), engine="fsdp", **FP32
        )


@pytest.mark.parametrize("precision", ["fp32", "fp16-master"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_layer_unfrozen_later_trains(precision, dtype):
    class Casting(nn.Sequential):
        def forward(self, rows):
            return self[2](self[0](rows.to(self[0].weight.dtype)).float().tanh())

    expected, model = net(), Casting(*net())
    model[0].to(dtype).requires_grad_(False)
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01, weight_decay=0)
    engine = accel.prepare(model, lr=0.01, precision=precision, backend="cpu", initial_loss_scale=64)
    for step in range(4):
        for own in (expected, model):
            own[0].requires_grad_(step >= 2)
        plain_step(expected, optimizer)
        engine.train_step(ROWS, loss_of)
    torch.testing.assert_close(engine.state_dict(), expected.state_dict(), atol=1e-3, rtol=0)


def test_an_unfrozen_layer_gets_the_state_that_the_factorys_optimizer_starts_with():
    class Primed(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params, 0.1, momentum=0.9, weight_decay=0)
            for weight in (weight for group in self.param_groups for weight in group["params"]):
                self.state[weight]["momentum_buffer"] = torch.ones_like(weight)

    expected, model = net(), net()
    model[0].requires_grad_(False)
    optimizer, engine = Primed(expected.parameters()), accel.prepare(model, optimizer=Primed, **FP32)
    for step in range(3):
        for own in (expected, model):
            own[0].requires_grad_(step >= 1)
        plain_step(expected, optimizer)
        engine.train_step(ROWS, loss_of)
    torch.testing.assert_close(engine.state_dict(), expected.state_dict())


def test_a_layer_that_the_optimizer_lacks_stays_put_with_a_warning(caplog):
    model = net()
    engine = accel.prepare(model, optimizer=torch.optim.SGD(model[2].parameters(), 0.1), **FP32)
    engine.train_step(ROWS, loss_of)
    assert torch.equal(model[0].weight, net()[0].weight) and not torch.equal(model[2].weight, net()[2].weight)
    assert "0.weight has a gradient but is not in the optimizer" in caplog.text


def test_a_copy_of_a_compiled_model_computes_with_its_own_weights(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend="eager"))
    engine = accel.prepare(net(), compile=True, lr=0.1, **FP32)
    engine.model(ROWS)
    copied = copy.deepcopy(engine.model)
    engine.train_step(ROWS, loss_of)
    torch.testing.assert_close(copied(ROWS), net()(ROWS))
    assert list(inspect.signature(copied.forward).parameters) == ["input"]


def test_an_interrupt_inside_the_model_leaves_nothing_on():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = net()
    engine = accel.prepare(model, precision="bf16", backend="cpu", lr=0.05)
    hook, state = model[1].register_forward_hook(interrupt), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        model(ROWS)
    hook.remove()
    assert not torch.is_autocast_enabled("cpu") and torch.equal(torch.get_rng_state(), state)
    losses = []
    for _ in range(10):
        losses.append(loss_of(model, ROWS))
        engine.backward(losses[-1])
        engine.step()
    assert losses[-1] < losses[0] / 4


# Only a power of two leaves fp16's rounding as it was. The weights move by about 0.1.
@pytest.mark.parametrize(("count", "tolerance"), [(8192, 0), (8000, 1e-4)])
def test_a_large_count_does_not_overflow_fp16(count, tolerance):
    def trained(count):
        model = net()
        settings = {"precision": "fp16", "backend": "cpu", "accumulation": 2, "initial_loss_scale": 4096}
        engine = accel.prepare(model, optimizer=torch.optim.SGD(model.parameters(), 0.02), **settings)
        for _ in range(6):
            engine.backward(loss_of(engine.model, ROWS), count=count)
            engine.step()
        assert engine.last_step.loss_scale == 4096
        return engine.state_dict()

    torch.testing.assert_close(trained(count), trained(None), atol=tolerance, rtol=0)


def test_two_optimizers_with_their_schedulers_train_and_resume(tmp_path):
    def start():
        model = net()
        matrices, others = ([one for one in model.parameters() if one.dim() == dim] for dim in (2, 1))
        whole_tensors = getattr(torch.optim, "Muon", torch.optim.Adafactor)
        optimizers = [whole_tensors(matrices, 0.02), torch.optim.AdamW(others, 0.01)]
        return model, optimizers, [lr_scheduler.StepLR(one, 1, 0.5) for one in optimizers]

    expected, optimizers, schedulers = start()
    for _ in range(4):
        expected.zero_grad()
        loss_of(expected, ROWS).backward()
        for one in (*optimizers, *schedulers):
            one.step()
    for resumes in (False, True):
        model, optimizers, schedulers = start()
        engine = accel.prepare(model, optimizer=optimizers, scheduler=schedulers, **FP32)
        if resumes:
            engine.load(tmp_path / "saved")
        rates(engine, 2)
        engine.save(tmp_path / "saved")
    assert engine.optimizer == optimizers and "AdamW" in json.dumps(engine.plan.to_json())
    torch.testing.assert_close(engine.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("then_steps", [False, True])
def test_zero_grad_after_the_last_backward_pass_drops_the_step(then_steps):
    expected, model = net(), net()
    plain_step(expected, torch.optim.SGD(expected.parameters(), 0.1))
    engine = accel.prepare(model, optimizer=torch.optim.SGD(model.parameters(), 0.1), **FP32)
    engine.backward(100 * loss_of(model, ROWS))
    engine.optimizer.zero_grad()
    if then_steps:
        engine.step()
    assert engine.last_step.skipped
    engine.backward(loss_of(model, ROWS))
    engine.step()
    torch.testing.assert_close(engine.state_dict(), expected.state_dict())


def test_a_write_into_half_weights_reaches_their_masters(accelerator):
    model, expected = net(), net()
    engine = accel.prepare(model, precision="fp16-master", lr=0.0, initial_loss_scale=64)
    for own in (model, expected):
        own[0].weight.data.clamp_(-0.25, 0.25)
    engine.train_step(ROWS, loss_of)
    torch.testing.assert_close(engine.state_dict(), expected.state_dict(), atol=0, rtol=0)
    model.load_state_dict(net(1).state_dict())
    torch.testing.assert_close(engine.state_dict(), net(1).state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("precision", "count", "clips", "warns"),
    [
        ("fp16", None, True, True),
        ("fp32", 8, True, True),
        ("fp16", 8, False, False),
        ("bf16", None, True, False),
    ],
)
def test_clipping_scaled_gradients_is_pointed_out(precision, count, clips, warns, caplog):
    engine = accel.prepare(net(), precision=precision, backend="cpu", initial_loss_scale=64)
    for _ in range(2):
        engine.backward(loss_of(engine.model, ROWS), count=count)
        if clips:
            nn.utils.clip_grad_norm_(engine.model.parameters(), 1.0)
        engine.step()
    assert caplog.text.count("pass clip=") == warns


def test_saving_in_the_middle_of_a_step_is_pointed_out(tmp_path, caplog):
    engine = accel.prepare(net(), accumulation=2, **FP32)
    engine.backward(loss_of(engine.model, ROWS))
    engine.save(tmp_path / "saved")
    assert "middle of a step" in caplog.text


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_modules_extra_state_is_kept(tmp_path):
    first, second = (accel.prepare(nn.Sequential(Counting(3, 1)), **FP32) for _ in range(2))
    first.model[0].calls = 7
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert second.model[0].calls == 7 and second.state_dict()["0._extra_state"] == {"calls": 7}


@pytest.mark.parametrize(("precision", "frozen_bytes"), [("fp32", 2), ("bf16", 2), ("fp16", 4)])
def test_the_memory_estimate_counts_frozen_weights_as_they_are_kept(precision, frozen_bytes):
    model = net()
    model[0].bfloat16().requires_grad_(False)
    plan = accel.prepare(model, precision=precision, backend="cpu").plan
    assert plan.memory.weights == sum(one.nbytes for one in model.parameters()) == 16 * frozen_bytes + 5 * 4


def test_a_row_of_nan_skips_the_step_and_spares_running_statistics(caplog):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    engine = accel.prepare(model, clip=1.0, **FP32)
    engine.train_step(ROWS, loss_of)
    before = engine.eval_step(ROWS, loss_of)
    engine.train_step(ROWS.index_fill(0, torch.tensor(2), torch.nan), loss_of)
    assert engine.last_step.skipped and "not finite" in caplog.text
    assert engine.eval_step(ROWS, loss_of) == before


class HostDraws(nn.Linear):
    def forward(self, rows):
        gain = float(torch.rand((), device="cpu")) + numpy.random.rand() + random.random()
        return super().forward(rows) * gain


def test_host_draws_in_the_forward_pass_resume_exactly(accelerator, tmp_path):
    first, second = (accel.prepare(HostDraws(3, 1), lr=0.0) for _ in range(2))
    first.train_step(ROWS, loss_of)
    first.save(tmp_path / "saved")
    expected = [float(first.train_step(ROWS, loss_of)) for _ in range(2)]
    second.load(tmp_path / "saved")
    assert [float(second.train_step(ROWS, loss_of)) for _ in range(2)] == expected
    assert expected[0] != expected[1]


def test_the_scripts_own_random_streams_go_on_as_without_accel():
    def drawn(step):
        torch.manual_seed(0), numpy.random.seed(0), random.seed(0)
        # An odd number of normal draws leaves NumPy a spare one.
        sizes = [0, 0, 1, 0, 1, 0, 3, 700]
        return [(step(), *numpy.random.randn(size), *torch.rand(size), random.random())[1:] for size in sizes]

    engine = accel.prepare(HostDraws(3, 1), **FP32)
    assert drawn(lambda: engine.train_step(ROWS, loss_of)) == drawn(lambda: None)


def test_two_models_draw_different_dropout_masks():
    def mask(seed):
        torch.manual_seed(seed)
        return accel.prepare(nn.Sequential(nn.Linear(3, 16), nn.Dropout()), **FP32)(ROWS) == 0

    assert torch.equal(mask(0), mask(0)) and not torch.equal(mask(0), mask(1))


def test_recomputing_the_whole_model_repeats_its_dropout():
    def gradient(call):
        torch.manual_seed(0)
        engine = accel.prepare(nn.Sequential(nn.Linear(3, 16), nn.Dropout()), **FP32)
        engine.backward(call(engine.model).sum())
        return engine.model[0].weight.grad

    recomputed = gradient(lambda model: checkpoint(model, ROWS, use_reentrant=False))
    torch.testing.assert_close(recomputed, gradient(lambda model: model(ROWS)))


@pytest.mark.parametrize("given", [None, False, True])
def test_tf32_is_left_alone_unless_it_is_given(monkeypatch, given):
    from dataclasses import replace

    hw, calls = accel.get_accelerator("cpu"), []
    monkeypatch.setattr(hw, "capabilities", replace(hw.capabilities, tf32=True))
    monkeypatch.setattr(hw, "set_tf32", calls.append)
    plan = accel.prepare(net(), tf32=given, **FP32).plan
    assert calls == ([] if given is None else [given])
    assert ("left as the script set it" if given is None else "change: TF32 is turned") in str(plan)


def test_the_plan_lists_each_change():
    model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.BatchNorm1d(3)).double()
    scheduler = lr_scheduler.StepLR(torch.optim.SGD(model.parameters(), 0.1), 1)
    plan = accel.prepare(model, scheduler=scheduler, precision="bf16", backend="cpu", micro_batch=2).plan
    for said in ("from float64 to float32", "bf16 autocast", "made dense", "Your SGD", "steps the StepLR"):
        assert said in "\n".join(plan.to_json()["changes"]) and said in str(plan)
    assert "over each micro-batch" in str(plan)


@pytest.mark.parametrize("given", [True, False])
def test_saving_without_the_scheduler_warns_once(tmp_path, caplog, given):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    engine = accel.prepare(model, optimizer=optimizer, scheduler=scheduler if given else None, **FP32)
    accel.save(tmp_path / "both", {"engine": engine, "scheduler": scheduler})
    assert "lacks" not in caplog.text
    engine.save(tmp_path / "alone")
    engine.save(tmp_path / "alone")
    assert caplog.text.count("this checkpoint lacks") == (0 if given else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_plan_says_when_frozen_layers_do_not_compute_in_fp32(dtype):
    model = net()
    model[0].to(dtype).requires_grad_(False)
    notes = " ".join(accel.prepare(model, **FP32).plan.notes)
    assert ("dtype=torch.float32" in notes) == (dtype == torch.bfloat16)
