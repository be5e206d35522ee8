"""`accel train` on the simulator against the same command on the CPU."""

import json
from pydoc_data.topics import topics

import pytest

from accel.backends.sim_npu import simulate
from accel.launchers.cli import main


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    text = tmp_path_factory.mktemp("data") / "text.txt"
    text.write_text(topics["assignment"], encoding="utf-8")

    def run(*flags):
        out = tmp_path_factory.mktemp("run") / "out"
        sizes = "--layers 2 --hidden 32 --heads 2 --seq-len 16 --dropout 0 --batch 6 --steps 8 --lr 0.01"
        assert main(["train", *sizes.split(), "--data", str(text), "--out", str(out), *flags]) == 0
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        choices = json.loads((out / "plan.json").read_text())["choices"]
        return lines, {name: choice["value"] for name, choice in choices.items()}

    return run


def curve(lines):
    return [*(line[name] for line in lines for name in ("loss", "grad_norm")), lines[-1]["val_loss"]]


@pytest.fixture(scope="module")
def on_cpu(train):
    curves = {}

    def run(model):
        if model not in curves:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("ACCEL_BACKEND", "cpu")
                curves[model] = curve(train("--model", model, "--precision", "fp32")[0])
        return pytest.approx(curves[model], rel=1e-4)

    return run


@pytest.mark.parametrize("model", ["gpt2", "internlm", "bert"])
def test_one_process_gives_the_cpus_curve_through_fused_attention(vendor, train, on_cpu, model, monkeypatch):
    calls, kernel = [], vendor.npu_fusion_attention
    monkeypatch.setattr(vendor, "npu_fusion_attention", lambda *a, **k: calls.append(k) or kernel(*a, **k))
    lines, plan = train("--model", model)
    assert curve(lines) == on_cpu(model)
    assert (plan["backend"], plan["precision"], plan["mask_format"]) == ("sim-npu", "fp32", "bool-hide")
    assert len(calls) >= 2 * 8


def test_two_processes_give_the_cpus_curve(hw, train, on_cpu):
    lines, plan = train("--model", "gpt2", "--nproc", "2")
    assert curve(lines) == on_cpu("gpt2")
    assert (plan["backend"], plan["engine"]) == (hw.name, "ddp")


def test_the_first_generation_gives_the_cpus_curve_with_the_vendors_optimizer(
    first_generation, train, on_cpu
):
    lines, plan = train("--model", "gpt2")
    assert curve(lines) == on_cpu("gpt2")
    assert plan["optimizer_kernel"] == "npu-fused"


@pytest.mark.parametrize(("profile", "precision"), [("910b2", "bf16"), ("910a", "fp16")])
def test_half_precision_follows_the_curve(npu, train, on_cpu, profile, precision):
    with simulate(profile=profile):
        lines, _ = train("--model", "gpt2", "--precision", precision)
    assert lines[-1]["val_loss"] == pytest.approx(on_cpu("gpt2").expected[-1], rel=0.02)
    assert curve(lines) != on_cpu("gpt2")


def test_an_offloaded_optimizer_gives_the_cpus_curve(hw, train, on_cpu):
    if reason := hw.capabilities.unsupported_engines.get("fsdp"):
        pytest.skip(reason)
    lines, plan = train("--model", "gpt2", "--engine", "fsdp", "--offload", "all")
    assert curve(lines) == on_cpu("gpt2") and plan["offload"] == "all"


def test_the_vendors_kernels_leave_split_tensors_alone(hw, train, on_cpu):
    lines, _ = train("--model", "internlm", "--nproc", "2", "--tensor-parallel", "2")
    assert curve(lines) == on_cpu("internlm")
