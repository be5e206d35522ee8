"""A call in Python is answered in keywords, and a command in flags."""

import pytest
import torch

import accel
from accel.errors import SettingsError
from accel.plan.spelling import as_keywords, names_keywords


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Try --micro-batch 2.", "Try micro_batch=2."),
        ("Use --engine ddp --zero 1, or drop --pipeline.", 'Use engine="ddp", zero=1, or drop pipeline.'),
        ("--min-lr 0.1 is above --lr 1e-05.", "min_lr=0.1 is above lr=1e-05."),
        ("--precision fp16-master cannot run", 'precision="fp16-master" cannot run'),
        ("--schedule decays, so it needs --steps.", "schedule decays, so it needs steps."),
        ("--betas (0.9, 0.5) is ignored", "betas=(0.9, 0.5) is ignored"),
        ("Add --lora RANK.", "Add lora=RANK."),
        ("It fits with --checkpoint-activations.", "It fits with checkpoint_activations=True."),
        ("with --zero 3 --checkpoint-activations", "with zero=3, checkpoint_activations=True"),
        ("Use --no-kernels, or --engine ddp --no-fuse.", 'Use kernels=False, or engine="ddp", fuse=False.'),
        ("set by --tf32", "set by tf32"),
        ("a rank's --batch 2 is the ranks' own", "a rank's batch=2 is the ranks' own"),
        ("Use --engine ddp, or --nproc 1.", 'Use engine="ddp", or `accel launch --nproc 1`.'),
        ("Use --pipeline 2 --nproc 4.", "Use pipeline=2 under `accel launch --nproc 4`."),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert as_keywords(flags, [], {}) == keywords


@pytest.mark.parametrize(
    "text",
    [
        "Run `accel train --batch 2 --resume`.",
        "Unknown key 'use --batch 2'.",
        'Unknown key "it\'s --batch 2".',
        "Cannot read runs/--batch/x, a--lr or --lr.json.",
        "pip install --no-deps",
    ],
)
def test_commands_quoted_text_and_paths_stay(text):
    assert as_keywords(text, [], {}) == text


def test_nproc_is_a_keyword_where_the_caller_passed_it():
    assert as_keywords("--nproc 2 cannot start them", [], {"nproc": "nproc"}) == "nproc=2 cannot start them"


@names_keywords(model="family")
def refuse(path, shard_bytes=0):
    raise SettingsError(f"Cannot write /home/{path}. Use --model bert or --shard-bytes 5.")


def test_a_function_names_its_own_arguments_and_leaves_their_text():
    with pytest.raises(SettingsError) as caught:
        refuse("runs/try --lr 3")
    assert str(caught.value) == 'Cannot write /home/runs/try --lr 3. Use family="bert" or shard_bytes=5.'


def test_a_call_from_a_command_keeps_the_flags():
    with pytest.raises(SettingsError, match="Use --model bert or --shard-bytes 5"):
        exec("refuse('x')", {"__name__": "accel.launchers.commands.export", "refuse": refuse})


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (lambda: accel.prepare(torch.nn.Linear(2, 2), micro_batch=0), "micro_batch must be at least 1"),
        (lambda: accel.prepare(torch.nn.Linear(2, 2), lr=0.1, min_lr=1, schedule="linear"), "min_lr=1"),
        (lambda: accel.models.build_model("gpt2", hidden=30, heads=4), "Use hidden=32"),
        (lambda: accel.models.generate(accel.models.build_model("gpt2"), [[1]], top_k=-1), "top_k is"),
    ],
)
def test_the_public_functions_name_keywords(call, keyword):
    with pytest.raises(accel.AccelError, match=keyword) as caught:
        call()
    assert "--" not in str(caught.value)


def test_the_plan_of_prepare_names_keywords():
    plan = accel.prepare(torch.nn.Linear(2, 2), backend="cpu", micro_batch=2, job_name="x").plan
    assert "set by micro_batch" in str(plan) and "job_name has no effect" in str(plan)
    assert "--micro-batch" not in str(plan.to_json())
