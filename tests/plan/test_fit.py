import re

import pytest

from accel.errors import SettingsError
from accel.plan.hardware import machine_for
from accel.plan.memory import check_fits, out_of_memory_advice
from accel.plan.shape import ModelShape
from tests.plan.facts import NO_DEEPSPEED, cards, cpu, gpt, plan, settings_in, users

GPT_1B = gpt(2048, 20, 16, 1024, 50257)
GPT_6B = gpt(3072, 53, 16, 1024, 50257)
GPT_18B = gpt(4096, 90, 16, 1024, 50257)
GPT_76B = gpt(10240, 60, 16, 1024, 50257)
GPT_454B = gpt(20480, 90, 128, 1024, 50257)


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_zero_papers_model_state(stage, gigabytes):
    shape = ModelShape(7_500_000_000, 7_500_000_000, 10**8)
    memory = plan(machine_for("64xV100-32GB"), shape, zero=stage, engine="deepspeed").memory
    assert round((memory.weights + memory.gradients + memory.optimizer) / 1e9, 1) == gigabytes


def test_the_zero_papers_traffic():
    """Stages 1 and 2 send what plain data parallelism does, and stage 3 half as much again."""
    shape = ModelShape(10**9, 10**9, 10**6)
    sent = [plan(machine_for("8xA100"), shape, zero=stage).memory.sent for stage in range(4)]
    assert sent == [3.5e9, 3.5e9, 3.5e9, 5.25e9]


def test_tensor_parallelism_sends_eight_bytes_for_each_hidden_element_and_block():
    made = plan(machine_for("2xA100"), GPT_1B, tensor_parallel=2, batch=4)
    assert made.memory.sent == 8 * (4 * 1024 * 2048) * 20


def test_replicas_reduce_once_and_shards_after_every_micro_batch():
    def sent(shards, accumulation, static_graph=True):
        shape = ModelShape(10**9, 10**9, 10**6, static_graph=static_graph)
        asked = {"shards": shards, "micro_batch": 1, "accumulation": accumulation}
        return plan(machine_for("16xA100"), shape, **asked).memory.sent / 1e9

    # Two bf16 gathers and an fp32 scatter among 8 shards; an fp32 all-reduce of one shard among 2 replicas.
    assert sent(8, 3) == 3 * (2 * 2 + 4) * 7 / 8 + 2 * 4 / 8 / 2
    assert sent(1, 1) == sent(1, 3) == 2 * 4 * 15 / 16
    assert sent(1, 3, static_graph=False) == 3 * sent(1, 1)


def test_the_search_shards_inside_a_node_where_that_fits():
    made = plan(cards("64xA100", deepspeed=NO_DEEPSPEED), GPT_6B, batch=4096, pipeline=1, tensor_parallel=1)
    assert (made.engine, made.mesh.replicas, made.mesh.shards) == ("fsdp", 8, 8)


def test_a_users_model_is_split_only_when_nothing_else_fits():
    assert not plan(machine_for("64xA100"), users(GPT_76B), batch=64).mesh.is_split
    one_huge_block = users(gpt(32768, 4, 64, 1024, 50257))
    made = plan(cards("64xA100", deepspeed=NO_DEEPSPEED), one_huge_block, batch=64)
    assert made.mesh.tensor > 1 and made.memory.has_headroom


def test_offload_moves_memory_to_the_host():
    asked = {"engine": "deepspeed", "zero": 3, "batch": 8}
    kept, moved = (
        plan(machine_for("8xV100"), GPT_6B, offload=part, **asked).memory for part in ("none", "all")
    )
    assert kept.host == moved.optimizer == moved.weights == 0
    assert moved.host >= 8 * (kept.weights + kept.optimizer + kept.gradients)
    assert moved.peak < kept.peak / 2


def test_a_model_that_fits_keeps_the_plain_layout():
    made = plan(machine_for("8xA100"), GPT_1B, batch=1024)
    assert (made.engine, made.zero, made.checkpoint_activations) == ("ddp", 0, False)
    assert made.micro_batch < 128
    assert made.micro_batch * made.accumulation * 8 == 1024
    assert "would need" in made.choices["micro_batch"].reason
    assert made.memory.has_headroom


@pytest.mark.parametrize(
    ("hardware", "shape"), [("8xV100-32GB", GPT_6B), ("8xV100-32GB", GPT_18B), ("1024xA100", GPT_454B)]
)
def test_auto_finds_a_layout_that_can_be_asked_for(hardware, shape):
    made = plan(machine_for(hardware), shape, batch=1024)
    assert made.memory.has_headroom
    assert "cheapest layout that fits" in str(made)
    names = (
        "engine",
        "zero",
        "offload",
        "pipeline",
        "tensor_parallel",
        "shards",
        "checkpoint_activations",
        "micro_batch",
    )
    again = plan(machine_for(hardware), shape, batch=1024, **{name: getattr(made, name) for name in names})
    assert again.memory == made.memory


def test_offload_is_the_last_resort():
    assert plan(machine_for("8xA100"), GPT_18B, batch=64).offload == "none"
    assert plan(machine_for("8xV100"), GPT_18B, batch=64).offload != "none"


def test_the_search_keeps_what_was_asked_and_what_is_installed():
    made = plan(machine_for("8xV100"), GPT_6B, batch=64, zero=3, micro_batch=8)
    assert (made.zero, made.micro_batch, made.checkpoint_activations) == (3, 8, True)
    assert plan(cards("8xV100", deepspeed=NO_DEEPSPEED), GPT_18B, batch=64).engine == "fsdp"


@pytest.mark.parametrize(
    "asked",
    [
        {"engine": "ddp"},
        {"zero": 1, "micro_batch": 8, "engine": "deepspeed"},
        {"engine": "fsdp", "accumulation": 1},
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_one_that_does(asked):
    with pytest.raises(SettingsError, match="does not fit") as caught:
        check_fits(plan(machine_for("8xV100"), GPT_6B, batch=64, **asked))
    flags = str(caught.value).rpartition(" with ")[2]
    assert plan(machine_for("8xV100"), GPT_6B, batch=64, **asked | settings_in(flags)).memory.fits


def test_it_says_how_many_devices_are_needed():
    made = plan(machine_for("8xV100"), GPT_76B, batch=64)
    needed = int(re.search(r"needs ([\d,]+) devices", made.way_to_fit)[1].replace(",", ""))
    assert made.to_json()["fits"] is False
    assert plan(machine_for(f"{needed}xV100"), GPT_76B, batch=64).memory.has_headroom
    assert not plan(machine_for(f"{needed - 8}xV100"), GPT_76B, batch=64).memory.has_headroom


def test_a_huge_model_on_a_cpu_is_refused_with_its_need():
    with pytest.raises(SettingsError, match=r"need about 7\.\d TB .* each has 16\.0 GB.*--for"):
        check_fits(plan(cpu(), GPT_454B, batch=8))


def test_ranks_on_a_cpu_share_its_memory():
    assert plan(cpu(4, memory=8000)).memory.capacity == 2000


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ({"micro_batch": 8}, "--micro-batch 4"),
        ({"micro_batch": 1}, "--zero 1"),
        ({"micro_batch": 1, "zero": 3}, "--checkpoint-activations"),
        ({"micro_batch": 1, "zero": 3, "checkpoint_activations": True}, "--offload optimizer"),
        ({"micro_batch": 1, "shards": 2, "checkpoint_activations": True}, "--shards 8"),
        (
            {"micro_batch": 1, "pipeline": 2, "checkpoint_activations": True},
            "--engine fsdp --zero 3 --shards 4",
        ),
        ({"micro_batch": 1, "offload": "all", "checkpoint_activations": True}, "more devices"),
    ],
)
def test_running_out_of_memory_gives_the_estimate_and_the_next_setting(asked, advice):
    text = out_of_memory_advice(plan(machine_for("8xA100"), GPT_1B, batch=64, **asked))
    assert "activations" in text
    assert advice in text.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "backend", "devices", "gibibytes"),
    [
        ("8xV100-32GB", "cuda", 8, 32),
        ("v100-16gb", "cuda", 1, 16),
        ("1,024 × NVIDIA A100 40GB", "cuda", 1024, 40),
        ("2xH100", "cuda", 2, 80),
        ("H200", "cuda", 1, 140),
        ("16xAscend-910A", "npu", 16, 32),
        ("8x910B", "npu", 8, 60.96),
        ("Ascend910B-64GB", "npu", 1, 60.96),
        ("Ascend910B-32GB", "npu", 1, 32),
    ],
)
def test_hardware_names(text, backend, devices, gibibytes):
    machine = machine_for(text)
    assert (machine.backend, machine.world_size, machine.device_memory) == (
        backend,
        devices,
        int(gibibytes * 2**30),
    )
    assert machine.local_size == min(devices, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8xA10", "Did you mean 'A100'"),
        ("0xA100", "1 to 65,536"),
        ("12xA100", "Use 8 or 16"),
        ("A100-0GB", "Unknown hardware"),
        ("", "Unknown hardware"),
        ("4xnone.json", "none.json"),
    ],
)
def test_bad_hardware(text, message):
    with pytest.raises(SettingsError, match=message):
        machine_for(text)


def test_a_users_own_profile(tmp_path):
    path = tmp_path / "T4.json"
    path.write_text('{"memory_gb": 15, "bf16": false, "devices": 4, "devices_per_node": 2, /* rented */}')
    machine = machine_for(str(path))
    assert (machine.world_size, machine.local_size, machine.device_memory) == (4, 2, 15 * 2**30)
    assert plan(machine).precision == "fp16"
    assert machine_for(f"6x{path}").world_size == 6
    for content, message in (('{"memory": 15}', "Did you mean 'memory_gb'"), ("{}", "memory_gb")):
        path.write_text(content)
        with pytest.raises(SettingsError, match=message):
            machine_for(str(path))
