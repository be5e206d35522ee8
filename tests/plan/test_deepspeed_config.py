import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import SettingsError
from accel.plan.shape import ModelShape
from tests.plan.facts import NO_DEEPSPEED, SMALL, cards, cpu, plan, refusal, said

COMMAND = {"batch": 8, "steps": 20, "clip": 1.0, "schedule": "cosine", "warmup": 2, "weight_decay": 0.1}
FULL = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.5,
    "steps_per_print": 10,
    "fp16": {"enabled": True, "initial_scale_power": 10, "hysteresis": 3, "loss_scale_window": 50},
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.2},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5, "warmup_type": "linear"}},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": False,
        "reduce_bucket_size": "auto",
        "allgather_bucket_size": 5e8,
        "stage3_prefetch_bucket_size": "auto",
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
    },
    "wandb": {"enabled": True, "project": "p"},
}
REFUSED_FILES = {
    "bing_bert_lamb_seq128.json": "sparse_attention",
    "bing_bert_onebit_adam.json": "optimizer.type",
}


def leaves(content, path=()):
    for key, value in content.items():
        yield from leaves(value, (*path, key)) if isinstance(value, dict) else [(*path, key)]


def test_a_full_config_is_in_force():
    made = plan(cards("2xV100"), defaults=COMMAND, deepspeed_config=FULL)
    expected = {
        "batch": 32,
        "micro_batch": 4,
        "accumulation": 4,
        "clip": 0.5,
        "precision": "fp16",
        "initial_loss_scale": 1024,
        "loss_scale_hysteresis": 3,
        "loss_scale_window": 50,
        "optimizer": "adamw",
        "lr": 0.01,
        "betas": (0.8, 0.9),
        "eps": 1e-6,
        "weight_decay": 0.2,
        "warmup": 5,
        "engine": "deepspeed",
        "zero": 3,
        "offload": "optimizer",
        "tracker": ("wandb",),
        "wandb_project": "p",
    }
    assert {name: getattr(made, name) for name in expected} == expected
    assert made.passed_on == {
        "zero_optimization": {
            "overlap_comm": False,
            "reduce_bucket_size": 64**2,
            "allgather_bucket_size": SMALL.parameters,
            "stage3_prefetch_bucket_size": 3686,
            "offload_optimizer": {"pin_memory": True},
        }
    }
    assert "steps_per_print in the DeepSpeed config has no effect" in said(made)


def test_auto_comes_from_the_settings_and_the_model_and_is_shown():
    config = {
        "train_batch_size": "auto",
        "fp16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
    }
    made = plan(cards("V100"), ModelShape(10**6, 10**6, 10**4), deepspeed_config=config, batch=6, lr=0.3)
    for name, value in {
        "batch": 6,
        "lr": 0.3,
        "precision": "fp16",
        "zero_optimization.reduce_bucket_size": 10**4,
    }.items():
        assert made.choices[name].value == value
        assert '"auto"' in made.choices[name].reason
    assert "won over" not in said(made)


def test_batch_arithmetic_that_does_not_add_up():
    config = {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    message = refusal(cpu(2), deepspeed_config=config)
    assert "4 × 2 × 2 ranks = 16, not 32" in message
    assert "--batch 32 --micro-batch 4 --accumulation 4" in message
    made = plan(cpu(2), deepspeed_config=config, batch=24)
    assert (made.batch, made.micro_batch, made.accumulation) == (24, 4, 3)
    assert "--batch 24 won over gradient_accumulation_steps" in made.choices["accumulation"].reason


def test_what_the_file_leaves_out_is_as_in_deepspeed_but_for_clipping():
    config = {"train_micro_batch_size_per_gpu": 3, "optimizer": {"type": "adam"}}
    made = plan(cards("2xA100"), defaults=COMMAND, deepspeed_config=config)
    assert (made.batch, made.precision, made.weight_decay, made.clip) == (6, "fp32", 0, 0)
    assert made.schedule.learning_rate(1) == made.schedule.learning_rate(20) == 1e-3


@pytest.mark.parametrize(
    ("kind", "params", "rule"),
    [("Adam", {}, "adamw"), ("Adam", {"adam_w_mode": False}, "adam"), ("LAMB", {"max_coeff": 0.3}, "lamb")],
)
def test_optimizer_types(kind, params, rule):
    made = plan(deepspeed_config={"optimizer": {"type": kind, "params": params}})
    assert (made.optimizer, made.max_coeff) == (rule, params.get("max_coeff", 10))


@pytest.mark.parametrize(
    ("machine", "engine", "expected"),
    [
        (cpu(1), "single", ("single", 0, "none")),
        (cpu(2), "ddp", ("ddp", 0, "none")),
        (cpu(2), "fsdp", ("fsdp", 3, "all")),
        (cpu(2), "auto", ("fsdp", 3, "all")),
        (cards("2xV100", deepspeed=NO_DEEPSPEED), "auto", ("fsdp", 3, "all")),
    ],
)
def test_the_same_file_on_other_engines(machine, engine, expected):
    made = plan(machine, deepspeed_config=FULL, engine=engine)
    assert (made.engine, made.zero, made.offload) == expected
    assert (made.batch, made.lr, made.clip, made.passed_on) == (32, 0.01, 0.5, {})
    assert "in place of" in made.choices["offload"].reason
    assert "zero_optimization.overlap_comm" in said(made)
    assert (engine == "auto") == ("in place of deepspeed" in made.choices["engine"].reason)


def test_flags_win_over_the_files_layout_and_scheduler():
    made = plan(cards("2xV100"), deepspeed_config=FULL, zero=0, schedule="constant", lr=1.0)
    assert (made.zero, made.offload, made.schedule.learning_rate(1)) == (0, "none", 0.2)
    made = plan(cards("2xV100"), deepspeed_config={"zero_optimization": {"stage": 1}}, offload="all")
    assert (made.zero, made.offload) == (3, "all")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimization": {"stge": 1}}, "'zero_optimization.stge' .* Did you mean 'stage'"),
        ({"zero_optimization": {"offload_param": {"devise": "cpu"}}}, "Did you mean 'device'"),
        ({"optimizer": {"typ": "Adam"}}, "Did you mean 'type'"),
        ({"optimizer": {"type": "Adamm"}}, "Did you mean 'Adam'"),
        ({"optimizer": {"type": "OneBitLamb"}}, 'dropped .* Use "Lamb"'),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "amsgrad .* Remove the key"),
        ({"scheduler": {"type": "OneCycle"}}, "cycle_momentum"),
        ({"amp": {"enabled": True}}, "amp .* dropped"),
        ({"fp16": True}, "fp16 .* takes an object"),
        ({"fp16": {"enabled": "yes"}}, "true or false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"train_batch_size": 0}, "train_batch_size .* at least 1"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, 'Use "cpu"'),
    ],
)
def test_bad_configs_name_the_key_and_the_fix(config, message):
    with pytest.raises(SettingsError, match=message):
        plan(deepspeed_config=config)


def test_a_dropped_feature_that_is_off_is_only_named():
    assert "amp in the DeepSpeed config has no effect" in said(
        plan(deepspeed_config={"amp": {"enabled": False}})
    )


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from(sorted({path[:length] for path in leaves(FULL) for length in (1, 2, 3)})),
    st.sampled_from(
        [None, "auto", "x", "", True, False, 0, -1, 2, 0.5, 1e300, float("nan"), [], [1], {}, {"a": 1}]
    ),
)
def test_any_damage_to_a_config_is_refused_or_planned(path, value):
    config = section = json.loads(json.dumps(FULL))
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = value
    with contextlib.suppress(SettingsError):
        made = plan(cards("2xV100"), defaults=COMMAND, deepspeed_config=config)
        assert "auto" not in json.dumps(made.passed_on, allow_nan=False)
        assert made.schedule.learning_rate(3) >= 0


@pytest.mark.parametrize(
    "machine", [cpu(), cpu(2, NO_DEEPSPEED), cards("8xV100")], ids=["cpu", "bare", "gpu"]
)
def test_every_key_of_published_configs_is_accounted_for(shared_data, tmp_path, machine):
    files = sorted((shared_data / "deepspeed-configs").glob("*.json"))
    assert len(files) >= 8
    for file in files:
        untidy = tmp_path / file.name
        text = "// ours\n" + file.read_text().rstrip().removesuffix("}") + ", /* end */ }"
        untidy.write_text(text, encoding="utf-8-sig", newline="\r\n")
        if file.name in REFUSED_FILES:
            message = refusal(machine, deepspeed_config=untidy)
            assert REFUSED_FILES[file.name] in message and "DeepSpeed itself has dropped" in message
            continue
        made = plan(machine, defaults=COMMAND, deepspeed_config=file)
        assert plan(machine, defaults=COMMAND, deepspeed_config=untidy).to_json() == made.to_json()
        report = json.dumps(made.to_json())
        # These decide a value together with another key, which is the one that its reason names.
        joint = ("device", "enabled", "type", "adam_w_mode", "warmup_max_lr")
        missing = [path for path in leaves(json.loads(file.read_text())) if ".".join(path) not in report]
        assert [path for path in missing if path[-1] not in joint] == []
