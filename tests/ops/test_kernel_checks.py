"""A backend's kernels are checked before their first use, can be switched off, and survive the compiler."""

import copy
import re
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import accel
from accel import Mask, ops
from accel.backends import kernel_checks
from accel.ops import reference
from accel.ops.dispatch import check_kernels
from tests.models.tiny import assert_same, batch_for, tiny


@pytest.fixture
def hw(accelerator):
    kernel_checks.forget(accelerator)
    yield accelerator
    kernel_checks.forget(accelerator)


def offer_rms_norm(monkeypatch, hw, kernel):
    own = hw.kernel
    monkeypatch.setitem(vars(hw), "kernel", lambda name: kernel if name == "rms_norm" else own(name))


def call(model, batch):
    return model(**batch)


def test_the_backends_own_kernels_pass_and_leave_the_generators_alone(hw):
    before = torch.get_rng_state(), hw.get_rng_state()
    halves = [torch.float16, *([torch.bfloat16] if hw.is_bf16_supported() else [])]
    assert check_kernels(hw, [torch.float32, *halves]) == {}
    assert_same((torch.get_rng_state(), hw.get_rng_state()), before)


def no_gradient_of_the_norm(x, weight, eps):
    return weight * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt().detach()


def fails(x, weight, eps):
    raise RuntimeError("no such operator.\nA long trace")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x, weight, eps: reference.rms_norm(x, weight, eps) * 1.02, "its result differs"),
        (lambda x, weight, eps: reference.rms_norm(x, weight, eps) * torch.nan, "its result differs"),
        (no_gradient_of_the_norm, "the gradient of its input 1 differs"),
        (fails, "it raised RuntimeError: no such operator. accel"),
    ],
)
def test_a_wrong_kernel_is_dropped_with_one_warning(hw, monkeypatch, kernel, reason):
    offer_rms_norm(monkeypatch, hw, kernel)
    x, weight = torch.randn(3, 8).to(hw.device).requires_grad_(), torch.randn(8).to(hw.device)
    with pytest.warns(UserWarning, match=f"rms_norm kernel failed its check.*{reason}"):
        # The check must stay out of the tensors that a checkpoint counts.
        first = checkpoint(ops.rms_norm, x, weight, 1e-5, use_reentrant=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gradient = torch.autograd.grad(first.sum(), x)
    expected = reference.rms_norm(x, weight, 1e-5)
    assert_same(first.cpu(), expected.cpu())
    assert_same(gradient[0].cpu(), torch.autograd.grad(expected.sum(), x)[0].cpu())


def test_attention_kernels_that_forget_the_causal_mask_are_dropped(hw, monkeypatch):
    dense = hw._attend

    def packed(q, k, v, *arguments, **options):
        return dense(*(part.transpose(0, 1)[None] for part in (q, k, v)), Mask(), 1.0, 0.0)[0].transpose(0, 1)

    monkeypatch.setitem(vars(hw), "_attend", lambda q, k, v, mask, *rest: dense(q, k, v, Mask(), *rest))
    monkeypatch.setitem(vars(hw), "_attend_packed", packed)
    zeros, values = torch.zeros(4, 1, 8).to(hw.device), torch.arange(4.0).view(4, 1, 1).repeat(1, 1, 8)
    with pytest.warns(UserWarning, match="attention kernel failed"), torch.inference_mode():
        out = hw.packed_attention(zeros, zeros, values.to(hw.device), [3, 1], causal=True)
    assert out[:, 0, 0].tolist() == pytest.approx([0, 0.5, 1, 3])
    assert set(kernel_checks.dropped(hw)) == {"attention", "packed_attention"}


def test_the_plan_names_the_kernels_and_one_that_was_dropped(hw, monkeypatch):
    if hw.capabilities.host_memory:
        pytest.skip("the host's kernels are checked at their first use")
    offer_rms_norm(monkeypatch, hw, fails)
    with pytest.warns(UserWarning, match="rms_norm kernel failed"):
        plan = accel.prepare(tiny("internlm"), precision="fp32").plan
    assert "rms_norm" in plan.choices["kernels"].reason
    assert any("rms_norm kernel failed its check" in note for note in plan.notes)


def test_kernels_false_holds_for_its_own_engine_in_both_passes(hw, monkeypatch):
    calls = []
    offer_rms_norm(monkeypatch, hw, lambda *given: calls.append("norm") or reference.rms_norm(*given))
    for name in ("_attend", "_attend_packed"):
        own = getattr(hw, name)
        monkeypatch.setitem(
            vars(hw), name, lambda *a, own=own, **k: calls.append("attention") or own(*a, **k)
        )
    model, batch = tiny("internlm"), batch_for("lm")
    settings = {"precision": "fp32", "lr": 0.01, "checkpoint_activations": True}
    without = accel.prepare(copy.deepcopy(model), kernels=False, **settings)
    with_kernels = accel.prepare(model, **settings)
    calls.clear()
    plain = [float(without.train_step(batch, call)) for _ in range(2)]
    without.backward(without(**{name: tensor.to(hw.device) for name, tensor in batch.items()})["loss"])
    assert calls == []
    assert [float(with_kernels.train_step(batch, call)) for _ in range(2)] == pytest.approx(plain, rel=1e-4)
    assert set(calls) == {"norm", "attention"}


def test_kernels_survive_the_compiler(hw, backend):
    if hw.capabilities.host_memory or not hw.capabilities.compile:
        pytest.skip("needs a device that compiles")
    model, batch = tiny("internlm", layers=1), batch_for("lm")
    # The compiler may take torch's own norm apart, and fuse it with its neighbours.
    words, losses, kernels = ("attention", "npu::npu_r", "npu::npu_s"), [], []
    for compiled in (False, True):
        engine = accel.prepare(
            copy.deepcopy(model), precision="bf16" if hw.is_bf16_supported() else "fp32", compile=compiled
        )
        engine.train_step(batch, call)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            losses.append(float(engine.train_step(batch, call)))
        operators = [event.name for event in profile.events() if re.fullmatch(r"(aten|npu)::\w+", event.name)]
        kernels.append({name for name in operators if any(word in name for word in words)})
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
    assert kernels[1] == kernels[0] != set()
