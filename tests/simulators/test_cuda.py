"""What sim-cuda takes from torch's CUDA build, and the rules that are CUDA's alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from accel.backends.selection import why_unavailable
from accel.simulators import cuda as driver
from accel.simulators.rules import RuleError
from accel.testing import run_ranks
from tests.simulators.observations import MIXED_DEVICES, QKV, differences, noise, outcome, with_gradients

pytestmark = pytest.mark.usefixtures("cuda")

# As an NVIDIA H200 answered. `test_differential.py` asks again wherever there is a real card.
REFUSED = {
    *("add in place to a host number", "add a host vector", "where with a host mask"),
    *("masked_fill with a host mask", "stack", "cat", "dot", "linear", "index a host tensor"),
    *("index_put with host values", "gather", "index_select", "embedding", "cross_entropy", "layer_norm"),
    *("foreach with a host vector", "host generator"),
}


def test_mixed_devices_follow_torchs_rules(hw):
    outcomes = {name: outcome(case, hw.device) for name, case in MIXED_DEVICES.items()}
    assert {name for name, seen in outcomes.items() if isinstance(seen, str)} == REFUSED


def test_it_is_never_taken_for_a_card(hw, monkeypatch):
    monkeypatch.delenv("ACCEL_BACKEND")
    assert accel.get_accelerator().name == "cpu" and "simulation" in why_unavailable("cuda")
    assert "process of its own" in why_unavailable("sim-npu")


def test_the_table_refuses_a_dtype_and_torch_explains_the_rest(hw):
    whole = torch.ones(2, 2, dtype=torch.long, device=hw.device)
    with pytest.raises(RuleError, match=r"'dtype'.* aten\.mm for torch\.int64"):
        whole @ whole
    with pytest.raises(RuntimeError, match="not implemented for 'Long'") as failure:
        whole.softmax(0)
    assert "not-simulated" not in str(failure.value)
    assert (
        "OpInfo"
        in json.loads(Path(driver.__file__).with_name("unsupported_dtypes.json").read_text())["source"]
    )


def describe_card():
    q = torch.ones(1, 2, 64, 64, dtype=torch.float16, device="cuda")
    causal = with_gradients(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *QKV, dtype=q.dtype
    )
    on_host = [(dtype, "cuda", values) for dtype, _, values in outcome(causal, "cpu")]
    assert differences({"": outcome(causal, "cuda")}, {"": on_host}) == {}
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(accel.get_accelerator().total_memory() + 1, dtype=torch.uint8, device="cuda")
    torch.empty(30 * 2**30, dtype=torch.uint8, device="cuda")
    kernel = SDPBackend(torch._fused_sdp_choice(q, q, q, None, 0.0, True))
    return torch.cuda.get_device_capability(), torch.cuda.is_bf16_supported(False), kernel.name


@pytest.mark.parametrize(
    ("profile", "facts"),
    [
        ("v100", ((7, 0), False, "EFFICIENT_ATTENTION")),
        ("a100", ((8, 0), True, "FLASH_ATTENTION")),
        ("h100", ((9, 0), True, "CUDNN_ATTENTION")),
    ],
)
def test_each_card_has_its_size_and_its_attention_kernel(monkeypatch, profile, facts):
    monkeypatch.setenv("ACCEL_SIM_PROFILE", profile)
    assert run_ranks(describe_card, 1, backend="sim-cuda", join=False) == [facts]


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
def test_dropout_in_attention_drops_its_share_and_backward_agrees(hw, kernel):
    q = torch.zeros(1, 1, 64, 64, dtype=torch.float16, device=hw.device)
    v = torch.eye(64, dtype=q.dtype, device=hw.device)[None, None].requires_grad_()
    with sdpa_kernel(kernel):
        weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)
    weights.sum().backward()
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(v.grad[..., 0], weights.sum(2), atol=1e-2, rtol=0)


def test_the_caching_allocator_keeps_freed_blocks(hw):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.ones(2**24, device=hw.device)
    assert torch.cuda.memory_reserved() - before == 2**26
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_pinned_memory_streams_and_events(hw):
    pinned, side, done = (
        torch.arange(3.0).pin_memory(),
        torch.cuda.Stream(),
        torch.cuda.Event(enable_timing=True),
    )
    start = torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        moved = pinned.to(hw.device, non_blocking=True) * 2
        done.record()
    done.synchronize()
    assert pinned.is_pinned() and moved.tolist() == [0, 2, 4] and start.elapsed_time(done) > 0


def test_a_triton_kernel_runs_in_the_interpreter(hw):
    import triton
    import triton.language as tl

    @triton.jit
    def row_sums(source, target, width: tl.constexpr):
        row = tl.program_id(0)
        tl.store(target + row, tl.sum(tl.load(source + row * width + tl.arange(0, width))))

    x, sums = noise(3, 8).to(hw.device), torch.empty(3, device=hw.device)
    row_sums[(3,)](x, sums, 8)
    torch.testing.assert_close(sums.cpu(), noise(3, 8).sum(1))


def test_what_needs_the_card_itself_is_not_simulated(hw):
    with pytest.raises(RuntimeError, match="rule 'not-simulated': A compiled CUDA kernel"):
        torch.cuda._sleep(1)
    rows = [torch.ones(size, device=hw.device) for size in (1, 2)]
    with pytest.raises(RuleError, match="'not-simulated'"):
        torch.nested.nested_tensor(rows).to_padded_tensor(0)
    assert (torch.ones(1, device=hw.device) + 1).item() == 2


def test_torchscript_runs_without_fusing(hw):
    scripted, x = torch.jit.trace(lambda x: (x + 1).tanh() * x, torch.ones(4)), noise(4)
    for _ in range(4):
        torch.testing.assert_close(scripted(x.to(hw.device)).cpu(), (x + 1).tanh() * x)


@pytest.mark.parametrize(
    ("first", "said"),
    [("import torch", "cuda:0"), ("import torch; torch.cuda.is_available()", "accel launch")],
)
def test_torch_may_be_imported_first_unless_it_has_looked_for_a_gpu(first, said):
    if driver.fetched_torch():
        pytest.skip("the installed torch is not a CUDA build")
    code = f"{first}; import accel; print((torch.ones(1, device=accel.get_accelerator().device) + 1).device)"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ, capture_output=True, text=True)
    assert said in done.stdout + done.stderr
