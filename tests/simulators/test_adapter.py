"""The real adapter, over torch_npu or its stand-in, against plain torch on the host."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from accel import Mask
from accel.backends import kernel_checks
from accel.backends.sim_npu import simulate
from accel.errors import BackendError
from accel.ops import reference
from accel.testing.conformance import CHECKS, run_check

pytestmark = pytest.mark.usefixtures("npu")


@pytest.fixture
def fused_calls(monkeypatch, vendor):
    calls, kernel = [], vendor.npu_fusion_attention
    monkeypatch.setattr(vendor, "npu_fusion_attention", lambda *a, **k: calls.append(k) or kernel(*a, **k))
    with kernel_checks.unchecked():
        yield calls


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def causal(q_len, k_len):
    return torch.arange(k_len) <= torch.arange(q_len)[:, None] + k_len - q_len


def attention_by_hand(q, k, v, seen, bias=0, scale=None):
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    weights = (q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias).exp() * seen
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-10) @ v


def with_gradients(function, inputs, device):
    inputs = [part.to(device, copy=True).requires_grad_() for part in inputs]
    out = function(*inputs)
    return [part.cpu() for part in (out, *torch.autograd.grad(out.sin().sum(), inputs))]


PADDING = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]]).bool()
BY_HEAD = noise(1, 4, 5, 5) > 0
# The queries, the mask, what it lets them see, and the sparse mode of each call of the kernel.
CASES = {
    "no mask": (5, None, True, [0]),
    "causal": (5, Mask.causal(), causal(5, 5), [2]),
    "cached keys": (2, Mask.causal(), causal(2, 5), [3]),
    "one query": (1, Mask.causal(), True, [0]),
    "more queries than keys": (7, Mask.causal(), causal(7, 5), [0]),
    "padding": (5, Mask.padding(PADDING), PADDING[:, None, None], [0]),
    "blind rows": (5, Mask.causal() & Mask.padding(PADDING), PADDING[:, None, None] & causal(5, 5), [3, 0]),
    "by head": (5, Mask.from_tensor(BY_HEAD, "bool-keep"), BY_HEAD, [0]),
}


@pytest.mark.parametrize("profile", ["910b2", "910a"])
@pytest.mark.parametrize("case", CASES)
def test_attention_takes_the_fastest_path_that_is_right(profile, case, fused_calls):
    q_len, mask, seen, modes = CASES[case]
    inputs = noise(2, 4, q_len, 8), noise(2, 2, 5, 8, seed=1), noise(2, 2, 5, 8, seed=2)
    with simulate(profile=profile) as hw:
        result = with_gradients(lambda *qkv: hw.attention(*qkv, mask), inputs, hw.device)
    expected = with_gradients(lambda *qkv: attention_by_hand(*qkv, seen), inputs, "cpu")
    torch.testing.assert_close(result, expected)
    assert [call["sparse_mode"] for call in fused_calls] == (modes if profile == "910b2" else [])


@pytest.mark.parametrize(("width", "value_width", "bias"), [(8, 8, noise(5, 5)), (776, 776, 0), (8, 4, 0)])
def test_what_the_kernel_cannot_take_goes_to_torch(hw, fused_calls, width, value_width, bias):
    inputs = noise(2, 1, 5, width), noise(2, 1, 5, width, seed=1), noise(2, 1, 5, value_width)
    mask = Mask.from_tensor(torch.zeros(5, 5) + bias, "additive")
    result = with_gradients(lambda *qkv: hw.attention(*qkv, mask, scale=0.02), inputs, hw.device)
    expected = with_gradients(lambda *qkv: attention_by_hand(*qkv, True, bias, 0.02), inputs, "cpu")
    torch.testing.assert_close(result, expected)
    assert not fused_calls


def test_values_may_be_wider_than_keys(hw, fused_calls):
    inputs = noise(2, 1, 5, 8), noise(2, 1, 5, 8, seed=1), noise(2, 1, 5, 12)
    result = with_gradients(hw.attention, inputs, hw.device)
    torch.testing.assert_close(
        result, with_gradients(lambda *qkv: attention_by_hand(*qkv, True), inputs, "cpu")
    )
    assert len(fused_calls) == 1


def test_a_causal_row_may_be_longer_than_the_fixed_mask(hw, fused_calls):
    q, k = torch.zeros(1, 1, 3, 1, device=hw.device), torch.arange(2100.0, device=hw.device).view(1, 1, -1, 1)
    assert hw.attention(q, k, k, Mask.causal()).flatten().tolist() == pytest.approx([1048.5, 1049, 1049.5])
    assert fused_calls[0]["atten_mask"].shape == (2048, 2048)


def test_autocast_reaches_the_kernel(hw):
    q = torch.ones(1, 1, 2, 8, device=hw.device)
    with hw.autocast("fp16"):
        assert hw.attention(q, q, q.half()).dtype == torch.float16


def test_dropout_drops_its_share_and_backward_agrees(hw):
    hw.manual_seed(0)
    q, v = torch.zeros(1, 1, 64, 64, device=hw.device), torch.eye(64, device=hw.device)[None, None]
    weights = hw.attention(q, q, v.requires_grad_(), dropout=0.25)
    weights.sum().backward()
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(v.grad[..., 0], weights.sum(2))


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("BSND", lambda x: x.transpose(1, 2)),
        ("BSH", lambda x: x.transpose(1, 2).flatten(2)),
        ("SBH", lambda x: x.permute(2, 0, 1, 3).flatten(2)),
    ],
)
def test_the_kernel_is_unscaled_and_not_causal_in_every_layout(hw, vendor, layout, arrange):
    q, k = noise(2, 4, 3, 8) / 2, noise(2, 2, 5, 8, seed=1)
    out = vendor.npu_fusion_attention(*(arrange(part.to(hw.device)) for part in (q, k, k)), 4, layout)[0]
    torch.testing.assert_close(out.cpu(), arrange(attention_by_hand(q, k, k, True, scale=1)))


ANGLES = noise(2, 1, 3, 4)
KERNELS = {
    "rms_norm": ((noise(2, 3, 8), noise(8)), lambda device: (1e-2,)),
    "swiglu": ((noise(2, 3, 8), noise(2, 3, 8, seed=1)), lambda device: ()),
    "rotary": ((noise(2, 2, 3, 8),), lambda device: (ANGLES.cos().to(device), ANGLES.sin().to(device))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_equal_the_reference(hw, name):
    inputs, rest = KERNELS[name]
    torch.testing.assert_close(
        with_gradients(lambda *parts: hw.kernel(name)(*parts, *rest(hw.device)), inputs, hw.device),
        with_gradients(lambda *parts: getattr(reference, name)(*parts, *rest("cpu")), inputs, "cpu"),
    )


def test_kernels_decline_what_the_card_would_refuse(hw):
    x = torch.ones(1, 1, 3, 8, device=hw.device)
    assert hw.kernel("rms_norm")(x.half(), x[0, 0, 0], 1e-6) is NotImplemented
    assert hw.kernel("swiglu")(x.half(), x) is NotImplemented
    assert hw.kernel("rotary")(x, x[..., :2], x[..., :2]) is NotImplemented
    hw.set_compile_mode(jit_compile=True)
    declined = hw.kernel("rotary")(x, x[..., :4], x[..., :4])
    hw.set_compile_mode(jit_compile=False)
    assert declined is NotImplemented


@pytest.mark.parametrize(("rule", "plain"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam)])
def test_the_fused_optimizer_behaves_like_torchs(hw, rule, plain):
    """Through fresh gradients, a schedule, a parameter that sits steps out, and a reloaded state."""
    results = []
    for device in (hw.device, "cpu"):
        weights = [nn.Parameter(noise(3, seed=seed).to(device)) for seed in range(3)]
        groups = [{"params": weights[:2], "weight_decay": 0.1}, {"params": weights[2:], "weight_decay": 0.0}]
        options = {"betas": (0.8, 0.9), "eps": 1e-3}
        fused = device == hw.device
        optimizer = (
            hw.fused_optimizer("npu-fused", groups, rule=rule, **options)
            if fused
            else plain(groups, **options)
        )
        for step in range(8):
            for index, weight in enumerate(weights):
                weight.grad = (
                    None if index == 1 and step in (0, 3) else noise(3, seed=step + index).to(device)
                )
            for group in optimizer.param_groups:
                group["lr"] = 0.1 / (step + 1)
            optimizer.step()
            if step == 1:
                saved = [copy.deepcopy(optimizer.state[weight]) for weight in weights]
            if step == 5:
                optimizer.state.update(zip(weights, saved, strict=True))
        results.append((weights, [dict(optimizer.state[weight]) for weight in weights]))
    torch.testing.assert_close(*results, check_device=False)


def test_the_fused_optimizer_refuses_what_it_would_get_wrong(hw):
    whole = torch.ones(4, device=hw.device)
    for weight, options in ((whole.bfloat16(), {}), (whole[:2], {}), (whole, {"bias_correction": False})):
        with pytest.raises(BackendError, match="--optimizer-kernel"):
            hw.fused_optimizer("npu-fused", [{"params": [nn.Parameter(weight)]}], **options)


@pytest.mark.parametrize("profile", ["910b2", "910a"])
def test_the_scaler_skips_an_overflow_seen_through_the_norm_alone(profile):
    with simulate(profile=profile) as hw:
        weight, probe = (nn.Parameter(torch.ones(1, device=hw.device)) for _ in range(2))
        scaler, optimizer, taken = hw.grad_scaler(init_scale=2.0**17), torch.optim.SGD([probe], lr=1), []
        for _ in range(3):
            weight.grad, before = None, probe.item()
            scaler.scale(weight.half().float().sum()).backward()
            probe.grad = weight.grad.square()
            scaler.step(optimizer)
            scaler.update(scaler.get_scale() / 2)
            taken.append(probe.item() != before)
    assert taken == [False, False, True]


def test_the_scaler_loads_a_state_saved_on_another_backend(hw):
    state = torch.amp.GradScaler("cpu", init_scale=8.0).state_dict()
    with pytest.raises(KeyError, match="dynamic"):
        torch.npu.amp.GradScaler().load_state_dict(state)
    scaler = hw.grad_scaler()
    scaler.load_state_dict(state)
    assert scaler.get_scale() == 8


def test_conformance_catches_a_divisor_left_to_the_cards_adam(hw, monkeypatch):
    monkeypatch.setattr(hw, "capabilities", replace(hw.capabilities, fused_grad_scale=True))
    outcome = run_check(next(check for check in CHECKS if "Adam kernels" in check.name), hw)
    assert outcome.status == "failed" and "torch-fused with clipping" in outcome.detail


def test_the_scaler_unscales_for_torchs_fused_adamw(hw):
    weights = []
    for device, scaler in (
        (hw.device, hw.grad_scaler(init_scale=64.0)),
        ("cpu", torch.GradScaler(enabled=False)),
    ):
        weights.append(nn.Parameter(torch.ones(2, device=device)))
        scaler.scale(weights[-1].square().sum()).backward()
        scaler.step(torch.optim.AdamW(weights[-1:], lr=0.1, eps=1.0, fused=True))
    torch.testing.assert_close(*weights, check_device=False)
