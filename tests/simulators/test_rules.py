import gc
import os

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
import accel.ops
from accel.backends.sim_npu import RuleError, RuleWarning, simulate
from accel.backends.sim_npu.vendor import npu_fusion_attention, npu_swiglu, optim
from accel.errors import BackendError
from accel.simulators.npu.stand_in.install import install
from accel.simulators.profiles import parse_size


def attend(x, **options):
    q = x.new_ones(2, 3, 4, 8)
    return npu_fusion_attention(q, q, q, **{"head_num": 3, "input_layout": "BNSD", **options})


def hidden(x, *shape):
    return x.new_zeros(shape, dtype=torch.bool)


MISTAKES = [
    ("host-tensor", lambda x: x + torch.ones(2)),
    ("host-tensor", lambda x: torch.cat([torch.ones(2), x])),
    ("host-tensor", lambda x: torch.zeros(()).add_(x.sum())),
    ("host-tensor", lambda x: torch.ones(2)[x.long()]),
    ("host-tensor", lambda x: x.index_put_((x > 0,), torch.ones(2))),
    ("host-tensor", lambda x: torch.embedding(x[None], torch.tensor([0]))),
    ("host-tensor", lambda x: x.gather(0, torch.tensor([0]))),
    ("host-tensor", lambda x: torch._foreach_add_([x], [torch.ones(2)])),
    ("host-tensor", lambda x: attend(x, atten_mask=hidden(x, 4, 4).cpu())),
    ("numpy", lambda x: x.numpy()),
    ("numpy", lambda x: numpy.asarray(x)),
    ("cuda", lambda x: x.cuda()),
    ("cuda", lambda x: torch.ones(2, device="cuda:0")),
    ("cuda", lambda x: torch.cuda.synchronize()),
    ("float64", lambda x: torch.zeros(2, dtype=torch.float64, device=x.device)),
    ("float64", lambda x: torch.zeros(2).double().to(x.device)),
    ("float64", lambda x: x.sum(dtype=torch.float64)),
    ("attention-mask", lambda x: attend(x, atten_mask=x.new_zeros(4, 4))),
    ("attention-mask", lambda x: attend(x, atten_mask=hidden(x, 2, 1, 1, 4))),
    ("attention-mask", lambda x: attend(x, atten_mask=hidden(x, 1, 3, 4, 4))),
    ("attention-mask", lambda x: attend(x, atten_mask=hidden(x, 4, 4), sparse_mode=2)),
    ("attention", lambda x: attend(x, input_layout="BSND")),
    ("attention", lambda x: attend(x, keep_prob=0.0)),
    ("attention", lambda x: attend(x, pse=x.half())),
    ("generation", lambda x: torch.npu.get_npu_overflow_flag()),
    ("fused-optimizer", lambda x: optim.NpuFusedAdamW([x]).zero_grad(set_to_none=True)),
    ("autocast", lambda x: torch.autocast("npu")(torch.nn.functional.binary_cross_entropy)(x, x)),
    ("fused-operator", lambda x: npu_swiglu(x.long())),
    ("out-of-memory", lambda x: x.new_zeros(10**12)),
    ("not-simulated", lambda x: x.to_sparse()),
]


@pytest.mark.parametrize(("rule", "mistake"), MISTAKES, ids=[rule for rule, _ in MISTAKES])
def test_a_mistake_names_its_rule_and_line(hw, rule, mistake):
    with pytest.raises(RuleError, match=f"sim-npu rule '{rule}'") as failure:
        mistake(torch.ones(2, device=hw.device))
    line = attend.__code__.co_firstlineno + 2 if "attend" in mistake.__code__.co_names else None
    assert f"at {__file__}:{line or mistake.__code__.co_firstlineno}: " in str(failure.value)


def test_a_mistake_inside_a_library_names_both_lines(hw):
    x = torch.ones(2, device=hw.device)
    with pytest.raises(RuleError, match=r"at .*test_rules.py:\d+: accel.ops.swiglu.*\n  in .*accel/"):
        accel.ops.swiglu(x, torch.ones(2))


def test_double_warns_and_gives_float32(hw):
    with pytest.warns(RuleWarning, match="'float64'") as caught:
        assert torch.ones(2, device=hw.device).double().dtype == torch.float32
    assert caught[0].filename == __file__
    assert torch.ones(2, device=hw.device).to("cpu", torch.float64).dtype == torch.float64


def test_the_first_generation_lacks_bf16_and_fused_operators(first_generation):
    x = torch.ones(2, device="npu")
    assert not first_generation.is_bf16_supported()
    for rule, mistake in (
        ("bf16", torch.Tensor.bfloat16),
        ("generation", attend),
        ("generation", npu_swiglu),
    ):
        with pytest.raises(RuleError, match=f"'{rule}'"):
            mistake(x)


@pytest.mark.parametrize(
    "overflow",
    [
        lambda x: x * 2,
        lambda x: x.mul_(2),
        lambda x: (x.float() * 2).half(),
        lambda x: x.copy_(x.float() * 2),
    ],
)
@pytest.mark.parametrize(("profile", "largest"), [("910a", 65504), ("910b2", float("inf"))])
def test_overflow_saturates_only_on_the_first_generation(overflow, profile, largest):
    with simulate(profile=profile):
        x = torch.tensor([40000, -40000, 1], dtype=torch.float16, device="npu")
        assert overflow(x).tolist() == [largest, -largest, 2]
        assert profile != "910a" or torch.npu.get_npu_overflow_flag()


def test_an_infinite_mask_is_no_overflow(first_generation):
    scores = torch.ones(2, dtype=torch.float16, device="npu")
    mask = torch.zeros_like(scores).masked_fill(torch.tensor([False, True]).npu(), -torch.inf)
    assert (scores + mask).softmax(0).tolist() == [1, 0]
    assert not torch.npu.get_npu_overflow_flag()


def test_memory_is_counted_by_storage(hw):
    gc.collect()
    hw.reset_peak_memory()
    start = hw.memory_allocated()
    x = torch.zeros(1000, device=hw.device)
    view = x[:10]
    (x + 1).half()
    del x
    assert (hw.memory_allocated() - start, hw.max_memory_allocated() - start) == (4000, 10000)
    view.resize_(2000)
    assert hw.memory_allocated() - start == 8000
    del view
    assert hw.memory_allocated() == start


def test_a_full_card_refuses_and_recovers(hw):
    gc.collect()
    with simulate(memory=hw.memory_allocated() + 6000):
        x = torch.zeros(1000, device=hw.device)
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4\.0 kB") as failure:
            x + 1
        assert hw.is_out_of_memory(failure.value)
        assert (x[:400] + 1).max().item() == 1
    assert hw.total_memory() == 64 * 2**30


@pytest.mark.parametrize(("text", "size"), [("4096", 4096), ("1.5GB", 1.5e9), ("32 GiB", 2**35), ("8m", 8e6)])
def test_sizes(text, size):
    assert parse_size(text) == size


@settings(derandomize=True, deadline=None)
@given(st.text() | st.from_regex(r"-?\d*\.?\d* ?[kmgx]?i?b?", fullmatch=True))
def test_any_text_is_a_positive_size_or_refused(text):
    try:
        assert parse_size(text) >= 1
    except BackendError as error:
        assert "ACCEL_SIM_MEMORY" in str(error)


@pytest.mark.parametrize("card", [{"profile": "910z"}, {"memory": "lots"}, {"memory": 0}])
def test_a_bad_card_is_refused_and_changes_nothing(hw, card):
    environment, capabilities = dict(os.environ), hw.capabilities
    with pytest.raises(BackendError, match="ACCEL_SIM_"), simulate(**card):
        pass
    assert (dict(os.environ), hw.capabilities) == (environment, capabilities)


def test_a_process_that_uses_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    with pytest.raises(BackendError, match="already uses cuda"):
        install.__wrapped__()


def test_torch_without_the_hooks_is_named(monkeypatch):
    monkeypatch.delattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
    with pytest.raises(BackendError, match=r"Install torch 2\.11"):
        install.__wrapped__()
