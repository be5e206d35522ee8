import gc
import os

import pytest
import torch

import accel
import accel.ops
from accel.backends.sim_npu import RuleError, RuleWarning, simulate
from accel.errors import BackendError
from accel.simulators.npu.stand_in.install import install

pytestmark = pytest.mark.usefixtures("npu")


def npu_swiglu(x):
    return accel.get_accelerator()._vendor.npu_swiglu(x)


def attend(x, **options):
    q, vendor = x.new_ones(2, 3, 4, 8), accel.get_accelerator()._vendor
    return vendor.npu_fusion_attention(q, q, q, **{"head_num": 3, "input_layout": "BNSD", **options})


def hidden(x, *shape):
    return x.new_zeros(shape, dtype=torch.bool)


MISTAKES = [
    ("host-tensor", lambda x: attend(x, atten_mask=hidden(x, 4, 4).cpu())),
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
    ("dtype", lambda x: torch.ones(2, dtype=torch.complex64).to(x.device)[x.long()]),
    ("fused-operator", lambda x: npu_swiglu(x.long())),
    ("attention", lambda x: attend(x, input_layout="TND")),
]


@pytest.mark.parametrize(("rule", "mistake"), MISTAKES, ids=[rule for rule, _ in MISTAKES])
def test_a_mistake_names_its_rule_and_line(hw, rule, mistake):
    with pytest.raises(RuleError, match=f"sim-npu rule '{rule}'") as failure:
        mistake(torch.ones(2, device=hw.device))
    assert f"at {__file__}:" in str(failure.value)


def test_double_warns_and_gives_float32(hw, stand_in):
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


def test_memory_is_counted_by_storage(hw, stand_in):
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


def test_a_full_card_refuses_and_recovers(hw, stand_in):
    gc.collect()
    with simulate(memory=hw.memory_allocated() + 6000):
        x = torch.zeros(1000, device=hw.device)
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4\.0 kB") as failure:
            x + 1
        assert hw.is_out_of_memory(failure.value)
        assert (x[:400] + 1).max().item() == 1
    assert hw.total_memory() == 64 * 2**30


@pytest.mark.parametrize("card", [{"profile": "910z"}, {"memory": "lots"}, {"memory": 0}])
def test_a_bad_card_is_refused_and_changes_nothing(hw, card):
    environment, capabilities = dict(os.environ), hw.capabilities
    with pytest.raises(BackendError, match="ACCEL_SIM_"), simulate(**card):
        pass
    assert (dict(os.environ), hw.capabilities) == (environment, capabilities)


def test_a_process_that_uses_a_gpu_is_refused(stand_in, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    with pytest.raises(BackendError, match="already uses cuda"):
        install.__wrapped__()


def test_torch_without_the_hooks_is_named(stand_in, monkeypatch):
    monkeypatch.delattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
    with pytest.raises(BackendError, match=r"Install torch 2\.11"):
        install.__wrapped__()


def test_the_vendors_own_table_sends_an_operator_to_the_host(hw, real, capfd, recwarn):
    x = torch.tensor([0.5, 2.0])
    assert torch.special.bessel_j0(x.to(hw.device)).cpu().equal(torch.special.bessel_j0(x))
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert "will fall back to run on the CPU" in said


def test_adam_never_takes_the_kernel_that_runs_on_the_host(hw):
    engine = accel.prepare(torch.nn.Linear(2, 2), optimizer="adam")
    choice = engine.plan.choices["optimizer_kernel"]
    assert choice.value == "npu-fused" and "would run Adam on the host" in choice.reason
