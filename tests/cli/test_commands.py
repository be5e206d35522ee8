import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel.launchers.flags import build_parser, given_settings, parse
from accel.launchers.terminal import printable
from accel.plan.resolve import resolve
from tests.cli.support import ROOT, TINY, environment, rows

FLAGS = sorted(build_parser().commands["train"]._option_string_actions.keys() - {"-h", "--help"})


def test_help_and_version_load_no_torch():
    script = (
        "import sys; from accel.launchers.cli import main\n"
        "assert [main(words) for words in ([], ['--help'], ['train', '--help'], ['--version'])] == [0] * 4\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--micro-batch" in done.stdout and done.stdout.endswith(f"accel {accel.__version__}\n")


def test_only_typed_flags_count_as_given():
    typed = "train --lr 0.001 --from x --betas 0.8 0.9 --offload --soft-prompt"
    typed += " --no-bias-correction --data a --data b c"
    assert given_settings(parse(typed.split())) == {
        "lr": 0.001,
        "from_": "x",
        "betas": [0.8, 0.9],
        "offload": "optimizer",
        "soft_prompt": 10,
        "bias_correction": False,
        "data": ["a", "b", "c"],
    }


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1", "--local_rank 1"])
def test_a_launchers_local_rank_is_accepted_on_either_side(flag):
    for line in (f"{flag} train --lr 1", f"train --lr 1 {flag}"):
        assert given_settings(parse(line.split())) == {"lr": 1.0}


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*FLAGS, "0", "-1", "2", "1e400", "nan", "", "auto", "--", "\x00"]), max_size=5)
)
def test_any_flags_give_settings_or_a_message(words):
    try:
        assert resolve(given_settings(parse(["train", *words]))).settings.keep >= 1
    except accel.AccelError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --micro_batch 3", "Did you mean '--micro-batch'"),
        ("train --ste 3", "no flag --ste"),
        ("train stray", "'stray' follows no flag"),
        ("train --steps many", "--steps"),
        ("train --steps 0", "--steps"),
        ("train --lr nan", "--lr"),
        ("train --loss-scale 1e300", "--loss-scale must be below"),
        ("train --bucket-mb 1e300", "--bucket-mb must be below"),
        ("train --precision fp61", "fp16"),
        ("train", "--data"),
        ("train --resume", "no --out"),
        ("train --data missing.txt", "missing.txt"),
        ("train --data empty.txt", "empty"),
        ("train --data short.txt --out deep/run", "short"),
        ("train --data short.txt --hidden 30 --heads 4", "do not divide"),
        ("train --data short.txt --backend tpu", "Unknown backend"),
        ("train --data short.txt --out short.txt", "is a file"),
        ("train --data short.txt --out short.txt/run", "Cannot write"),
        ("train --data short.txt --nnodes 2", "--node-rank"),
        ("plan --preset GPT_157B", "GPT_175B"),
        ("plan --for 8xZ80", "Z80"),
        ("generate --prompt a", "--from"),
        ("generate --from . --temperature -1", "temperature"),
        ("generate --from .", "config.json"),
        ("export --from . --out x", "config.json"),
        ("launch --nproc 2", "Nothing to launch"),
        ("launch --nproc 2 python x.py", "without `python`"),
        ("launch --nproc 0 short.txt", "--nproc"),
        ("compare a b", "a"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_leaves_nothing(command, line, said, tmp_path):
    Path("empty.txt").touch()
    Path("short.txt").write_text("To be")
    result = command(*line.split())
    assert result.code == 2
    assert result.err.startswith("accel: error: ") and said in result.err and "Traceback" not in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.txt", "short.txt"]


def test_a_name_cannot_steer_the_terminal(command):
    assert "\x1b" not in command("train", "--data", "\x1b[2Jx.txt").err
    assert printable("a\x1b[0m\r\x9b\u202e é\t\n") == "a\\x1b[0m\\r\\x9b\\u202e é\t\n"


def test_doctor_names_the_backend_and_why_not_the_others(command, accelerator):
    result = command("doctor", "--json", "--out", "report.json")
    facts = json.loads(result.out)
    assert (result.code, facts["backend"], facts["passed"]) == (0, accelerator.name, True)
    assert all(entry["available"] or entry["problem"] for entry in facts["backends"].values())
    assert json.loads(Path("report.json").read_text()) == facts
    assert ("a simulation on the CPU" in command("doctor").out) == accelerator.capabilities.simulated


def test_doctor_fails_when_the_backend_computes_wrongly(command, monkeypatch):
    monkeypatch.setattr(type(accel.get_accelerator("cpu")), "_attend", lambda self, q, *rest: q * 0)
    assert command("doctor").code == 1


def test_plan_needs_no_data_and_no_such_hardware(command):
    plan = json.loads(
        command("plan", "--json", "--layers", 12, "--hidden", 768, "--heads", 12, "--seq-len", 1024).out
    )
    assert plan["parameters"] == 124_439_808  # GPT-2 small.
    for name in (
        "backend",
        "precision",
        "engine",
        "optimizer",
        "batch",
        "micro_batch",
        "zero",
        "mask_format",
    ):
        assert plan["choices"][name].keys() == {"value", "reason"}
    elsewhere = json.loads(command("plan", "--json", "--for", "8xV100-32GB").out)
    assert (elsewhere["choices"]["precision"]["value"], elsewhere["world_size"]) == ("fp16", 8)


def test_plan_counts_the_ranks_of_several_machines(command):
    Path("hosts").write_text("a slots=2\nb slots=4\n")
    for flags in (["--nnodes", 3, "--nproc", 2, "--node-rank", 0], ["--hostfile", "hosts"]):
        plan = json.loads(command("plan", "--json", "--pipeline", 3, *flags).out)
        assert (plan["world_size"], plan["data_parallel"]) == (6, 2)


def test_a_preset_of_one_family_needs_no_model_flag(command):
    assert "7,321,948,160" in command("plan", "--preset", "internlm-7b", "--for", "8xH200").out
    assert "--model internlm" in command("plan", "--preset", "internlm-7b", "--model", "gpt2").err


def test_plan_says_what_train_does(command, train, recipe):
    train("run", "--tokenizer", "chars")
    planned = json.loads(command("plan", *recipe[1:], "--tokenizer", "chars", "--json").out)
    trained = json.loads(Path("run/plan.json").read_text())
    # Only a run that starts makes changes to a model and a process.
    assert trained["changes"] and planned == {**trained, "changes": []}


def test_a_model_too_large_is_refused_before_the_data_is_opened(command):
    result = command("train", "--preset", "GPT_175B", "--data", "never-read.txt", "--out", "run")
    assert result.code == 2 and re.search(r"need about \d\.\d TB", result.err)
    assert not Path("run").exists()


def test_a_trained_run_writes_its_text_and_exports_it(command):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Path("verse.txt").write_text("one two\x1b three\n" * 200)
    flags = ["--data", "verse.txt", "--tokenizer", "chars", "--steps", 100, "--lr", 0.01, "--out", "run"]
    assert command("train", *TINY, *flags).code == 0
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert rows("run")[-1]["val_loss"] < 0.2

    greedy = ["--prompt", "one", "--temperature", 0, "--max-tokens", 11]
    assert command("export", "--from", "run", "--out", "exported").code == 0
    shutil.copytree("run/checkpoints/step-00000100", "moved")
    checkpoint = "run/checkpoints/step-00000100"
    for source in ("run --tokenizer chars", checkpoint, "exported", "moved --tokenizer run"):
        assert command("generate", "--from", *source.split(), *greedy).out == "one two\x1b three\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        assert command("generate", "--from", "run", *greedy).out == "one two\\x1b three\n"
    assert "'Z'" in command("generate", "--from", "run", "--prompt", "Z").err
    assert command("export", "--from", "run", "--out", "exported").code == 2

    tokenizer, model = (
        AutoTokenizer.from_pretrained("exported"),
        AutoModelForCausalLM.from_pretrained("exported"),
    )
    ids = model.generate(torch.tensor([tokenizer.encode("one")]), max_new_tokens=11, do_sample=False)
    assert tokenizer.decode(ids[0]) == "one two\x1b three"


def test_compare_names_the_step_where_runs_part(command, train):
    train("a")
    train("b", "--stop-at", 5)
    train("b", "--resume", "--lr", 0.05)
    assert "first differ at step 7" in command("compare", "a", "b").out


def test_the_manual_lists_every_flag_as_the_command_has_it():
    manual = (ROOT / "docs/commands.md").read_text("utf-8")
    rewritten = runpy.run_path(str(ROOT / "docs/flag_tables.py"))["with_current_tables"](manual)
    assert manual == rewritten, "Run python docs/flag_tables.py."
    documented = set(re.findall(r"^\| `(-[\w-]+)[^`]*` \| (.*) \|$", manual, re.MULTILINE))
    actual = {
        (action.option_strings[0], action.help.replace("%%", "%"))
        for parser in build_parser().commands.values()
        for action in parser._actions
        if action.option_strings and action.dest not in ("help", "local_rank", "attached")
    }
    assert documented == actual
