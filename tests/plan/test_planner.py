import copy
import json
from dataclasses import replace

import pytest

import accel
from accel.backends.capabilities import Library
from accel.plan.hardware import machine_for
from accel.plan.machine import describe
from tests.plan.facts import NO_DEEPSPEED, SMALL, cards, cpu, plan, refusal, said, settings_in

APEX = Library("25.05")


@pytest.mark.parametrize(
    ("machine", "precision", "reason"),
    [
        (cpu(), "fp32", "neither bf16 nor fp16"),
        (cards("V100"), "fp16", "only emulates bf16"),
        (cards("A100"), "bf16", "natively"),
        (cards("Ascend910A"), "fp16", "has no bf16"),
        (cards("Ascend910B"), "bf16", "natively"),
    ],
)
def test_auto_precision_is_the_fastest_native_one(machine, precision, reason):
    choice = plan(machine).choices["precision"]
    assert choice.value == precision
    assert reason in choice.reason


def test_the_machine_at_hand(accelerator):
    made = plan(describe(accelerator.name, nproc=1))
    assert (made.backend, made.mask_format) == (accelerator.name, accelerator.capabilities.mask_format)
    assert ("simulation" in made.choices["backend"].reason) == accelerator.capabilities.simulated


@pytest.mark.parametrize(
    ("machine", "asked", "expected"),
    [
        (cpu(), {}, ("single", 0, "none")),
        (cpu(2), {}, ("ddp", 0, "none")),
        (cpu(2), {"zero": 0}, ("deepspeed", 0, "none")),
        (cpu(2), {"zero": 2}, ("deepspeed", 2, "none")),
        (cpu(2), {"offload": "optimizer"}, ("deepspeed", 2, "optimizer")),
        (cpu(2), {"offload": "all"}, ("deepspeed", 3, "all")),
        (cpu(2), {"engine": "fsdp"}, ("fsdp", 3, "none")),
        (cpu(2), {"engine": "fsdp", "offload": True}, ("fsdp", 3, "all")),
        (cpu(2), {"zero": 2, "precision": "fp16"}, ("fsdp", 3, "none")),
        (cpu(1), {"zero": 2, "precision": "fp16"}, ("single", 0, "none")),
        (cpu(2, NO_DEEPSPEED), {"zero": 0}, ("ddp", 0, "none")),
        (cpu(2, NO_DEEPSPEED), {"offload": "optimizer"}, ("fsdp", 3, "all")),
        (cpu(2), {"engine": "apex-ddp"}, ("ddp", 0, "none")),
        (cards("2xV100", apex=APEX), {"engine": "apex-ddp"}, ("apex-ddp", 0, "none")),
        (cpu(2), {"pipeline": 2}, ("model-parallel", 0, "none")),
        (cpu(4), {"pipeline": 2, "engine": "deepspeed", "zero": 1}, ("fsdp", 3, "none")),
        (cpu(4), {"pipeline": 2, "engine": "ddp", "zero": 1}, ("fsdp", 3, "none")),
        (cpu(4), {"pipeline": 2, "engine": "deepspeed"}, ("ddp", 0, "none")),
        (cpu(4), {"tensor_parallel": 2, "zero": 2}, ("fsdp", 3, "none")),
        (cpu(2), {"tensor_parallel": 2, "engine": "single"}, ("model-parallel", 0, "none")),
        (cpu(2), {"tensor_parallel": 2, "engine": "fsdp", "zero": 3}, ("model-parallel", 0, "none")),
        (cpu(2), {"tensor_parallel": 2, "offload": "optimizer"}, ("fsdp", 3, "all")),
        (cpu(1), {"engine": "model-parallel"}, ("single", 0, "none")),
        (cpu(4), {"shards": 2, "zero": 2}, ("fsdp", 3, "none")),
        (cpu(2), {"pipeline": 0, "tensor_parallel": 0}, ("ddp", 0, "none")),
    ],
)
def test_engine(machine, asked, expected):
    made = plan(machine, **asked)
    assert (made.engine, made.zero, made.offload) == expected
    for name, value in asked.items():
        if value and getattr(made, name) != value:
            assert "in place of" in made.choices[name].reason


def test_apex_ddp_options_map_onto_ddp():
    made = plan(cpu(2), engine="apex-ddp", message_size=2**20)
    assert made.bucket_mb == 4
    assert "apex is not installed" in made.choices["engine"].reason
    assert plan(cpu(2), engine="apex-ddp", delay_allreduce=True).delay_allreduce


@pytest.mark.parametrize(
    ("machine", "asked", "cause", "fix"),
    [
        (cards("Ascend910A"), {"precision": "bf16"}, "has none", "--precision fp16"),
        (cpu(2), {"engine": "single"}, "one copy", "--engine ddp"),
        (cpu(2), {"engine": "ddp", "zero": 2}, "shards nothing", "--engine deepspeed"),
        (cpu(2), {"engine": "fsdp", "zero": 1}, "weights", "--zero 3"),
        (cpu(2), {"zero": 2, "offload": "all"}, "needs ZeRO stage 3", "--zero 3"),
        (cpu(2), {"engine": "deepspeed", "precision": "fp16"}, "refuses fp16", "--precision auto"),
        (cpu(2, NO_DEEPSPEED), {"engine": "deepspeed"}, "not installed", "--engine auto"),
        (cpu(), {"optimizer": "apex-lamb"}, "FusedLAMB", "--optimizer lamb"),
        (
            cpu(),
            {"optimizer": "lamb", "optimizer_kernel": "torch-fused"},
            "no lamb",
            "--optimizer-kernel auto",
        ),
        (cpu(), {"schedule": "cosine"}, "end of the run", "--steps 10"),
        (
            cards("Ascend910B"),
            {"precision": "fp32", "optimizer_kernel": "apex-fused"},
            "not for",
            "--optimizer-kernel auto",
        ),
    ],
)
def test_a_refusal_names_the_cause_and_a_fix_that_works(machine, asked, cause, fix):
    message = refusal(machine, **asked)
    assert cause in message
    assert fix.removesuffix(" 10") in message
    assert plan(machine, **asked | settings_in(fix)).engine != "auto"


def test_processes_need_devices_and_a_launcher():
    assert "Use --nproc 2" in refusal(cards("4xA100", device_count=2))
    assert "accel launch --nproc 2" in refusal(cpu(), nproc=2)


def test_an_engine_that_the_backend_lacks():
    machine = cpu(2)
    lacks = dict.fromkeys(("fsdp", "deepspeed", "pipeline"), "not on this device")
    machine = replace(machine, capabilities=replace(machine.capabilities, unsupported_engines=lacks))
    assert "not on this device" in refusal(machine, engine="fsdp")
    assert "Drop --pipeline" in refusal(machine, pipeline=2)
    assert plan(machine, zero=3).engine == "ddp"
    assert plan(machine, tensor_parallel=2).engine == "model-parallel"
    assert "Use --nproc 2" in refusal(replace(machine, world_size=4, local_size=4), tensor_parallel=2)


def test_a_backend_may_bring_an_optimizer_kernel_of_its_own():
    machine = cpu(2)
    machine = replace(machine, capabilities=replace(machine.capabilities, optimizer_kernels=("tpu-fused",)))
    assert plan(machine).optimizer_kernel == plan(machine, optimizer_kernel="TPU-fused").optimizer_kernel
    assert plan(machine).optimizer_kernel == "tpu-fused"
    assert "whole tensors" in plan(machine, engine="fsdp").choices["optimizer_kernel"].reason
    assert "Did you mean 'tpu-fused'" in refusal(machine, optimizer_kernel="tpu-fuse")


def test_unused_parameters_matter_unless_the_graph_is_static():
    assert "--find-unused-parameters has no effect" in said(plan(cpu(2), find_unused_parameters=False))
    changing = replace(SMALL, static_graph=False)
    assert "has no effect" not in said(plan(cpu(2), changing, find_unused_parameters=False))


def test_the_plan_shows_fusing_and_kernels():
    made = plan(cards("Ascend910B"))
    assert (made.choices["fuse"].value, made.choices["kernels"].value) == (False, True)
    assert "swiglu" in made.choices["kernels"].reason
    assert "swiglu" not in str(plan(cards("Ascend910B"), kernels=False))
    assert plan(defaults={"fuse": True}).fuse and not plan(defaults={"fuse": True}, fuse=False).fuse


@pytest.mark.parametrize(
    ("machine", "asked", "kernel", "reason"),
    [
        (cpu(), {}, "torch-fused", "Some CPU"),
        (cpu(), {"offload": "optimizer"}, "torch-fused", "Some CPU"),
        (cpu(), {"optimizer_kernel": "deepspeed-cpu"}, "deepspeed-cpu", "--optimizer-kernel"),
        (cpu(), {"bias_correction": False}, "multi-tensor", "without bias correction"),
        (cpu(), {"optimizer": "bert-adam"}, "multi-tensor", "no bert-adam"),
        (cpu(2), {"optimizer": dict, "zero": 1}, "factory", "this rank's part of each tensor"),
        (cards("A100", apex=APEX), {}, "apex-fused", "A100"),
        (cards("A100", apex=Library(lacks={"apex-fused": "no amp_C"})), {}, "torch-fused", "no amp_C"),
        (
            cards("A100", apex=APEX),
            {"optimizer": "lamb"},
            "deepspeed-fused",
            "not apex-fused: it has no lamb",
        ),
        (cards("A100", apex=APEX), {"optimizer": "apex-lamb"}, "apex-fused", "FusedLAMB"),
        (cards("2xA100"), {"optimizer": "lamb", "zero": 1}, "multi-tensor", "whole tensors"),
        (cards("A100"), {"offload": "optimizer"}, "deepspeed-cpu", "host memory"),
        (cards("A100", deepspeed=NO_DEEPSPEED), {"offload": "all"}, "torch-fused", "not installed"),
        (cards("Ascend910A"), {}, "npu-fused", "Ascend910A"),
        (cards("2xAscend910A"), {"engine": "fsdp"}, "multi-tensor", "whole tensors"),
    ],
)
def test_kernel(machine, asked, kernel, reason):
    choice = plan(machine, **asked).choices["optimizer_kernel"]
    assert choice.value == kernel
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("ranks", "asked", "expected"),
    [
        (1, {}, (12, 12, 1)),
        (1, {"micro_batch": 5}, (12, 5, 3)),
        (1, {"micro_batch": 50}, (12, 12, 1)),
        (3, {"batch": 7}, (7, 3, 1)),
        (2, {"batch": 32, "accumulation": 4}, (32, 4, 4)),
        (2, {"micro_batch": 4, "accumulation": 2}, (16, 4, 2)),
        (2, {"batch": 32, "pipeline": 2}, (32, 4, 8)),
    ],
)
def test_batch_arithmetic(ranks, asked, expected):
    made = plan(cpu(ranks), defaults={"batch": 12}, **asked)
    assert (made.batch, made.micro_batch, made.accumulation) == expected


def test_without_a_batch_the_rows_decide():
    made = plan(micro_batch=2)
    assert (made.batch, made.micro_batch, made.accumulation) == (None, 2, None)


def test_the_schedule_does_not_depend_on_the_ranks():
    asked = {"steps": 100, "warmup": 10, "schedule": "linear", "lr": 1.0, "min_lr": 0.1}
    for ranks in (1, 4):
        rate = plan(cpu(ranks), **asked).schedule.learning_rate
        assert [rate(update) for update in (5, 10, 56, 101)] == pytest.approx([0.5, 1.0, 0.55, 0.1])


@pytest.mark.parametrize(
    "idle",
    [
        {"min_lr": 1e-5},
        {"max_coeff": 0.3},
        {"loss_scale": 128},
        {"bucket_mb": 1},
        {"delay_allreduce": True},
        {"tf32": True},
        {"betas": (0.5, 0.5), "optimizer": dict},
        {"bias_correction": True, "optimizer": "bert-adam"},
        {"loss_scale_window": 5, "loss_scale": 8, "precision": "fp16"},
    ],
)
def test_no_setting_is_silently_without_effect(idle):
    assert f"--{next(iter(idle)).replace('_', '-')} has no effect: " in said(plan(**idle))


def test_other_hardware_overrides_the_backend_and_the_processes():
    made = plan(machine_for("8xA100"), backend="npu", nproc=2)
    assert (made.backend, made.world_size) == ("cuda", 8)
    assert "--backend has no effect" in said(made) and "--nproc has no effect" in said(made)


def test_a_plan_prints_copies_and_becomes_json():
    made = plan(optimizer=dict, batch=4, betas=(0.5, 0.6))
    assert copy.deepcopy(made) == made
    data = json.loads(json.dumps(made.to_json()))
    assert data["parameters"] == SMALL.parameters
    assert data["choices"]["optimizer"] == {"value": "dict", "reason": "set by --optimizer"}
    assert data["choices"]["mask_format"]["value"] == "additive"
    assert "\x1b" not in str(replace(made, notes=("\x1b[2J",)))
    assert not hasattr(made, "learning_rate")


def test_slurm_may_show_each_task_only_its_own_device(monkeypatch):
    hw = accel.get_accelerator("cpu")
    monkeypatch.setattr(hw, "capabilities", replace(hw.capabilities, shared_device=False))
    for name, value in {"PROCID": "1", "NTASKS": "4", "LOCALID": "1", "TRES_PER_TASK": "cpu=2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "4 processes need a device each" in refusal(describe("cpu"))
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "cpu=2,gres/gpu=1")
    assert plan(describe("cpu")).data_parallel == 4
