"""A call in Python is answered in keywords, and a command in flags."""

import pytest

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
