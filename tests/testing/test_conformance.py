import dataclasses
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import accel
from accel.backends import selection
from accel.backends.attention import sdpa_attention
from accel.backends.cpu import CpuAccelerator
from accel.backends.sim_npu import simulate
from accel.masks import Mask
from accel.testing.conformance import CHECKS, check_backend, run_check

EXAMPLE = Path(__file__).parents[2] / "examples/toy_backend"


@pytest.fixture
def selection_restored(monkeypatch):
    for cache in ("_loaded", "_failures", "_by_device_type"):
        monkeypatch.setattr(selection, cache, dict(getattr(selection, cache)))
    yield
    selection._plug_ins.cache_clear()


def test_every_backend_conforms(accelerator):
    report = check_backend(accelerator)
    assert report.passed, str(report)
    skipped = {outcome.detail for outcome in report.outcomes if outcome.status == "skipped"}
    assert not skipped or not accelerator.capabilities.shared_device
    assert ("(a simulation)" in report.summary) == accelerator.capabilities.simulated


@pytest.mark.accel_requires("simulated", collective_backend="hccl")
def test_so_does_a_card_that_saturates_and_has_no_bf16(accelerator):
    with simulate(profile="910a") as hw:
        report = check_backend(hw)
    assert report.passed, str(report)
    skipped = [outcome.name for outcome in report.outcomes if outcome.status == "skipped"]
    assert skipped == [check.name for check in CHECKS if "bf16" in check.name]


def test_the_example_backend_installs_and_conforms(tmp_path, monkeypatch, selection_restored):
    assert len((EXAMPLE / "accel_toy.py").read_text().splitlines()) < 60
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source], check=True
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    selection._plug_ins.cache_clear()
    report = check_backend(accel.get_accelerator("toy"))
    assert report.summary == f"toy: {len(CHECKS)} passed", str(report)


def flipped_polarity(q, k, v, mask, scale, dropout):
    hidden = ~mask.keep(q.shape[2], k.shape[2], q.device)
    return sdpa_attention(q, k, v, Mask.from_tensor(hidden, "bool-keep"), scale, dropout)


def top_left_causal(q, k, v, mask, scale, dropout):
    if mask.needs_tensor:
        return sdpa_attention(q, k, v, mask, scale, dropout)
    return F.scaled_dot_product_attention(q, k, v, is_causal=mask.is_causal, scale=scale)


def nan_for_blind_rows(q, k, v, mask, scale, dropout):
    keep = mask.keep(q.shape[2], k.shape[2], q.device)
    return (q @ k.mT * scale).masked_fill(~keep, -torch.inf).softmax(-1) @ v


def wrong_key_gradient(q, k, v, *rest):
    return sdpa_attention(q, 0.9 * k + 0.1 * k.detach(), v, *rest)


def sees_the_future(q, k, v, mask, scale, dropout):
    return sdpa_attention(q, k, v, Mask(), scale, dropout)


def without_epsilon(name):
    return (lambda x, weight, eps: F.rms_norm(x, weight.shape, weight)) if name == "rms_norm" else None


FAULTS = {
    "flipped polarity": ("_attend", flipped_polarity, "masks: known answers"),
    "no scale": ("_attend", lambda *args: sdpa_attention(*args[:4], 1.0, args[5]), "attention fp32"),
    "default scale only": (
        "_attend",
        lambda *args: sdpa_attention(*args[:4], None, 0.0),
        "attention: own scale",
    ),
    "no dropout": ("_attend", lambda *args: sdpa_attention(*args[:5], 0.0), "attention: dropout"),
    "top-left causal": ("_attend", top_left_causal, "attention: cached keys"),
    "NaN for blind rows": ("_attend", nan_for_blind_rows, "attention fp16"),
    "wrong gradient": ("_attend", wrong_key_gradient, "attention fp32"),
    "sees the future": ("_attend", sees_the_future, "training fp32"),
    "wrong dense mask": ("attention_mask", lambda *args: torch.zeros(1, 1, 2, 3), "masks: dense format"),
    "wrong kernel": ("kernel", without_epsilon, "operations fp32"),
    "unlisted kernel": ("kernel", without_epsilon, "fused kernels"),
    "no memory count": ("memory_allocated", lambda: 0, "memory"),
    "no peak": ("max_memory_allocated", lambda: 0, "memory"),
    "no seed": ("seed_device", lambda seed: None, "seeds"),
    "another seed on resume": ("seed_device", lambda seed: torch.seed(), "save and resume"),
    "no generator state": ("set_rng_state", lambda state: None, "seeds"),
    "no autocast": ("autocast", lambda precision: nullcontext(), "autocast bf16"),
    "no scaler": ("grad_scaler", lambda **options: torch.GradScaler("cpu", enabled=False), "gradient scaler"),
    "no devices": ("device_count", lambda: 0, "device"),
}


@pytest.fixture
def broken(selection_restored):
    hw = CpuAccelerator()
    hw.name = "broken"
    hw.capabilities = dataclasses.replace(hw.capabilities, fused_kernels=frozenset())
    selection._loaded["broken"] = hw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_plug_ins", lambda: {"broken": ""})
        yield hw


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_backend_fails_the_check_for_its_fault(broken, fault):
    method, wrong, name = FAULTS[fault]
    setattr(broken, method, wrong)
    outcome = run_check(next(check for check in CHECKS if check.name == name), broken)
    assert (outcome.status, outcome.traceback) == ("failed", "")


def test_the_report_is_fit_for_a_bug_tracker(broken):
    def fail():
        raise RuntimeError(f"\x1b[31mEZ9999 | ``` <b>\nsee {Path.home()}/ascend/log")

    broken.synchronize = broken.versions = fail
    report = check_backend(broken, quick=True)
    text = str(report)
    assert [outcome.name for outcome in report.failures] == ["device"]
    assert text.startswith("# accel conformance on broken: 1 failed, 5 passed")
    assert f"| torch | {torch.__version__} |" in text
    assert r"| device | **FAILED** | RuntimeError: EZ9999 \| \`\`\` \<b> see ~/ascend/log |" in text
    assert "## device\n\n````\nTraceback" in text and "\x1b" not in text
    assert json.loads(json.dumps(report.to_json()))["passed"] is False
