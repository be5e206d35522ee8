"""The cuda adapter against stand-ins that have the signatures of the installed torch.cuda."""

import warnings
from types import SimpleNamespace
from unittest.mock import call, create_autospec

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import CausalBias

import accel
from accel.backends import cuda, selection
from accel.errors import BackendError
from accel.ops import reference
from accel.plan.machine import describe
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve
from accel.testing.conformance import CHECKS, run_check

pytestmark = pytest.mark.usefixtures("fresh_selection")

P100, V100, A100 = ("Tesla P100", 6, 0), ("Tesla V100", 7, 0), ("NVIDIA A100", 8, 0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Call it with the cards to install. It returns the stand-ins by name."""

    def install(*cards, build="12.8", nodes=None):
        gpus = [
            SimpleNamespace(
                name=name, gcnArchName=name, major=major, minor=minor, total_memory=(index + 1) * 10**10
            )
            for index, (name, major, minor) in enumerate(cards)
        ]
        answers = {
            "is_available": bool(cards),
            "device_count": len(cards),
            "current_device": len(cards) - 1,
            "get_arch_list": ["sm_70", "sm_90a", "sm_100", "compute_120"],
            "is_bf16_supported": True,
            "memory_allocated": 11,
            "max_memory_allocated": 22,
            "get_rng_state": torch.tensor([3], dtype=torch.uint8),
        }
        silent = "set_device synchronize reset_peak_memory_stats empty_cache manual_seed set_rng_state"
        answers |= dict.fromkeys([*silent.split(), "get_device_properties"])
        fakes = {
            key: create_autospec(getattr(torch.cuda, key), return_value=value)
            for key, value in answers.items()
        }
        fakes["get_device_properties"].side_effect = gpus.__getitem__
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 27, 3))
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(cuda, "DEVICE_NODES", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for index in range(len(cards) if nodes is None else nodes):
            (tmp_path / f"nvidia{index}").touch()
        return SimpleNamespace(**fakes)

    return install


def test_each_call_reaches_torch_cuda(machine):
    fakes = machine(A100, A100)
    hw = accel.get_accelerator()
    assert (hw.name, hw.device, hw.device_count()) == ("cuda", torch.device("cuda:1"), 2)
    assert (hw.memory_allocated(), hw.max_memory_allocated(), hw.total_memory()) == (11, 22, 2 * 10**10)
    assert hw.process_group_backend() == "cpu:gloo,cuda:nccl"
    assert hw.versions() == {"CUDA": "12.8", "NCCL": "2.27.3"}
    state = hw.get_rng_state()
    for action, fake, expected in [
        (lambda: hw.set_device(1), fakes.set_device, call(1)),
        (hw.synchronize, fakes.synchronize, call()),
        (hw.empty_cache, fakes.empty_cache, call()),
        (hw.reset_peak_memory, fakes.reset_peak_memory_stats, call()),
        (lambda: hw.seed_device(7), fakes.manual_seed, call(7)),
        (lambda: hw.set_rng_state(state), fakes.set_rng_state, call(state, 1)),
    ]:
        action()
        assert fake.call_args_list == [expected]
    with pytest.raises(BackendError, match=r"There is no GPU 2.*CUDA_VISIBLE_DEVICES"):
        hw.set_device(2)


@pytest.mark.parametrize(("cards", "precision"), [([V100], "fp16"), ([A100], "bf16"), ([A100, V100], "fp16")])
def test_auto_precision_goes_by_compute_capability_not_by_emulation(machine, cards, precision):
    machine(*cards)
    choice = make_plan(resolve({}), describe()).choices["precision"]
    assert choice.value == precision
    assert f"compute capability {cards[-1][1]}.0" in choice.reason


@pytest.mark.parametrize(("card", "native"), [(V100, False), (A100, True)])
def test_bf16_and_tf32_are_native_from_compute_capability_8(machine, card, native):
    machine(card)
    facts = accel.get_accelerator().capabilities
    assert (facts.native_bf16, facts.tf32, facts.native_fp16) == (native, native, True)


@pytest.mark.parametrize(
    ("cards", "precision"),
    [
        ([("gfx906:sramecc+:xnack-", 9, 0)], "fp16"),
        ([("gfx1030", 10, 3)], "fp16"),
        ([("gfx908", 9, 0)], "bf16"),
        ([("gfx90a:sramecc+:xnack-", 9, 0)], "bf16"),
        ([("gfx1100", 11, 0)], "bf16"),
        ([("gfx942", 9, 4), ("gfx1030", 10, 3)], "fp16"),
    ],
)
def test_on_amd_bf16_goes_by_the_architectures_name(machine, monkeypatch, cards, precision):
    machine(*cards, build=None)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    choice = make_plan(resolve({}), describe()).choices["precision"]
    assert choice.value == precision and f"({cards[-1][0].partition(':')[0]})" in choice.reason


def test_tf32_is_set_for_products_and_convolutions(machine, monkeypatch):
    machine(A100)
    flags = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [owner.allow_tf32 for owner in flags]
    try:
        for enabled in (True, False):
            accel.get_accelerator().set_tf32(enabled)
            assert [owner.allow_tf32 for owner in flags] == [enabled, enabled]
    finally:
        flags[0].allow_tf32, flags[1].allow_tf32 = before


def test_on_a_gpu_redirecting_changes_nothing(machine):
    fakes = machine(A100)
    with accel.redirect_cuda() as redirection:
        torch.cuda.synchronize()
        assert torch.device("cuda:0").type == "cuda"
    assert fakes.synchronize.called and redirection.redirected == {}


def test_a_users_own_stand_in_for_a_gpu_needs_no_cuda_build(machine):
    machine(V100, build=None)
    assert make_plan(resolve({}), describe()).precision == "fp16"


def test_an_npu_that_answers_for_cuda_is_no_gpu(machine):
    machine(A100, build=None, nodes=0).is_available.__module__ = "torch_npu.npu"
    assert "no NVIDIA GPU" in selection.why_unavailable("cuda")


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old.", stacklevel=1)
    return False


@pytest.mark.parametrize(
    ("cards", "build", "available", "cause"),
    [
        ([], None, None, "has an NVIDIA GPU, but torch .* was built without CUDA"),
        ([], "13.0", old_driver, "driver on your system is too old"),
        ([], "13.0", None, "finds no device. Check nvidia-smi"),
        ([P100], "13.0", None, "compute capability 6.0, and torch .* has kernels only from 7.0"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_a_silent_cpu_run(machine, cards, build, available, cause):
    machine(*cards, build=build, nodes=1).is_available.side_effect = available
    with pytest.warns(UserWarning, match=f"cuda backend is present but unusable.*{cause}"):
        assert accel.get_accelerator().name == "cpu"
    with pytest.raises(BackendError, match=cause):
        accel.get_accelerator("cuda")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("nodes", "visible", "cause"), [(0, None, "no NVIDIA GPU"), (1, "", "hides every GPU")]
)
def test_no_gpu_is_no_fault(machine, monkeypatch, nodes, visible, cause):
    machine(nodes=nodes)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert accel.get_accelerator().name == "cpu"
    assert cause in selection.why_unavailable("cuda")


class OnHostTensors(cuda.CudaAccelerator):
    """The adapter's own choice of attention paths, with torch's host kernels behind them."""

    device = torch.device("cpu")

    def seed_device(self, seed):
        torch.default_generator.manual_seed(seed)


@pytest.mark.parametrize("card", [V100, A100])
def test_attention_paths_conform(machine, card):
    machine(card)
    checks = [check for check in CHECKS if check.name.startswith(("attention", "masks", "fused"))]
    outcomes = [run_check(check, OnHostTensors()) for check in checks]
    assert [
        (outcome.name, outcome.status, outcome.detail) for outcome in outcomes if outcome.status != "passed"
    ] == []


def test_cached_causal_attention_passes_torch_no_dense_mask(machine, monkeypatch):
    machine(A100)
    calls = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **options: calls.append(args))
    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 2, 9, 8)
    with torch.autocast("cpu", torch.bfloat16):
        accel.get_accelerator().attention(q, k, k, accel.Mask.causal())
    ((*tensors, mask),) = calls
    assert [(part.dtype, part.shape[1]) for part in tensors] == [(torch.bfloat16, 4)] * 3
    assert isinstance(mask, CausalBias)
    assert (mask.variant.name, mask.seq_len_q, mask.seq_len_kv) == ("LOWER_RIGHT", 3, 9)


def test_fused_rms_norm_matches_the_plain_form_and_declines_mixed_dtypes(machine):
    machine(A100)
    kernel = accel.get_accelerator().kernel("rms_norm")
    x, weight = torch.randn(3, 5, 8), torch.randn(8)
    torch.testing.assert_close(kernel(x, weight, 0.1), reference.rms_norm(x, weight, 0.1))
    assert kernel(x.half(), weight, 0.1) is NotImplemented
