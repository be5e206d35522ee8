import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from accel.engines.base import Engine
from accel.launchers.training import monitor
from accel.models import build_model, export
from tests.cli.support import TINY, checkpoints, contents, losses, rows


def test_the_run_folder_holds_what_is_promised(train, accelerator):
    result = train("run", "--eval-every", 5, "--save-every", 2, "--keep", 2, "--precision", "fp32")
    lines = rows("run")
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert all(line["lr"] == 0.01 and line["grad_norm"] > 0 and line["tokens_per_s"] > 0 for line in lines)
    assert lines[0]["loss"] == pytest.approx(math.log(256), rel=0.01)
    assert [line["step"] for line in lines if "val_loss" in line] == [5, 10, 12]
    assert [line["step"] for line in lines if "test_loss" in line] == [12]
    assert lines[-1]["val_loss"] < 0.8 * lines[0]["loss"]
    assert lines[-1]["val_perplexity"] == pytest.approx(math.exp(lines[-1]["val_loss"]))
    assert all(lines[-1][f"seconds_{phase}"] > 0 for phase in ("forward", "backward", "update", "save"))
    assert checkpoints("run") == ["step-00000010", "step-00000012"]
    assert json.loads(Path("run/plan.json").read_text())["choices"]["backend"]["value"] == accelerator.name
    assert re.search(r"step 12/12: loss [\d.]+, [\d,]+ tokens/s, 00:00 left", result.out)


def test_a_terminal_gets_a_progress_bar(train, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(r"step 12/12 \|.{20}\| loss [\d.]+, [\d,]+ tokens/s, 00:00 left", train("run").err)


def test_without_out_each_run_gets_a_new_folder(command, recipe, train):
    assert [command(*recipe, "--steps", 1).code for _ in range(2)] == [0, 0]
    assert [len(rows(run)) for run in Path("runs").iterdir()] == [1, 1]


def test_the_micro_batch_does_not_change_the_curve(train):
    for micro_batch in (12, 4, 5):
        train(f"by-{micro_batch}", "--batch", 12, "--micro-batch", micro_batch, "--precision", "fp32")
    assert losses("by-4") == pytest.approx(losses("by-12"), rel=1e-5)
    assert losses("by-5") == pytest.approx(losses("by-12"), rel=1e-5)


@pytest.mark.usefixtures("needs_sim_npu")
def test_a_device_is_read_in_batches_and_gives_the_hosts_curve(train, monkeypatch):
    train("host", "--precision", "fp32")
    reads, read = [], monitor.Monitor.read
    monkeypatch.setattr(monitor, "_SECONDS_BETWEEN_READS", math.inf)
    monkeypatch.setattr(monitor.Monitor, "read", lambda self: reads.append(self._engine.steps) or read(self))
    train("device", "--backend", "sim-npu", "--precision", "fp32", "--save-every", 5)
    assert reads == [5, 10, 12]
    assert losses("device") == pytest.approx(losses("host"), rel=1e-4)


def test_an_overflow_is_skipped_logged_and_valid_json(train, caplog):
    train("run", "--precision", "fp16", "--initial-loss-scale", 2**22)
    first, last = rows("run")[0], rows("run")[-1]
    assert (first["skipped"], first["grad_norm"]) == (True, None)
    assert "skipped" not in last and last["loss_scale"] < 2**22
    assert "Step 1 is skipped: its gradients overflowed" in caplog.text


def test_another_run_or_somebodys_files_are_never_overwritten(train):
    train("run")
    Path("papers").mkdir()
    Path("papers/plan.json").write_text("my plan")
    Path("other").mkdir()
    Path("other/run.json").write_text("{}")
    before = contents(".")
    assert "Add --resume" in train("run", code=2).err
    assert "Add --resume" in train("run", "--nproc", 2, code=2).err
    for flags in ([], ["--resume"]):
        assert "not a run" in train("papers", *flags, code=2).err
        assert "does not describe a run" in train("other", *flags, code=2).err
    assert contents(".") == before and not Path("papers/.lock").exists()


def test_running_out_of_memory_gives_advice_and_does_not_block_the_retry(train, monkeypatch):
    def exhausted(*args, **options):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "train_step", exhausted)
        said = train("run", "--hidden", 32, "--tokenizer", "chars", code=2).err
    assert "Tried to allocate 2 GiB" in said and "activations" in said and "Next, try" in said
    train("run")
    assert len(rows("run")) == 12


def test_a_run_starts_from_another_and_a_soft_prompt_saves_kilobytes(command, train, text):
    train("base", "--tokenizer", "chars", "--hidden", 64, "--steps", 20)
    start = ["train", "--from", "base", "--data", text, "--steps", 6, "--batch", 5]
    assert command(*start, "--out", "more").code == 0
    assert losses("more")[0] < 0.85 * losses("base")[0]

    prompt = [*start, "--soft-prompt", 4, "--soft-prompt-init", "the", "--lr", 0.05]
    assert command(*prompt, "--out", "whole").code == 0
    assert command(*prompt, "--out", "prompt", "--stop-at", 3).code == 0
    assert command("train", "--resume", "--out", "prompt").code == 0
    assert losses("prompt") == losses("whole")
    assert sum(map(len, contents("prompt/checkpoints/step-00000006").values())) < 15_000
    assert sum(map(len, contents("base/checkpoints").values())) > 500_000
    assert command("generate", "--from", "prompt", "--prompt", "the", "--max-tokens", 5).code == 0
    assert "Drop --model" in command(*start, "--model", "bert").err


def test_a_soft_prompts_model_may_move_but_not_change(command, train, text):
    for name, seed in (("base", 0), ("other", 1)):
        export(build_model("gpt2", layers=1, hidden=16, seq_len=16, vocab_size=256, seed=seed), name)
    start = ["train", "--from", "base", "--data", text, "--soft-prompt", "--steps", 2, "--out", "run"]
    assert "so keep" in command(*start, "--stop-at", 1).out
    Path("base").rename("moved")
    assert "which is gone" in command(*start, "--resume").err
    Path("other").rename("base")
    assert "frozen weights are not those" in command(*start, "--resume").err
    sample = ["generate", "--from", "run", "--tokenizer", "bytes", "--prompt", "a", "--max-tokens", 1]
    assert "have changed since" in command(*sample).err
    assert command(*start, "--resume", "--from", "moved").code == command(*sample).code == 0


def test_a_run_resumes_after_its_starting_model_and_tokenizer_are_gone(command, train, text):
    train("base", "--tokenizer", "chars", "--steps", 1)
    start = ["train", "--from", "base", "--tokenizer", "base", "--data", text, "--steps", 4]
    assert command(*start, "--out", "whole").code == command(*start, "--out", "run", "--stop-at", 2).code == 0
    shutil.rmtree("base")
    assert command("train", "--resume", "--out", "run").err.count("goes on with its own copy") == 2
    assert losses("run") == losses("whole")


def test_the_commands_own_log_may_already_be_in_its_folder(train):
    Path("run").mkdir()
    Path("run/train.log").write_text("started")
    assert re.search(r"memory: .* before building the model, .* after", train("run", "--steps", 1).out)
    assert Path("run/train.log").read_text() == "started"


def test_a_classifier_reports_its_accuracy_and_writes_no_text(command, train):
    Path("moods.csv").write_text("text,label\n" + "aaaa,glad\nzzzz,sad\n" * 40)
    flags = ["--model", "bert", "--task", "classify", "--data", "moods.csv", "--steps", 40, "--lr", 0.01]
    assert command("train", *TINY, *flags, "--out", "run").code == 0
    assert (rows("run")[-1]["val_accuracy"], rows("run")[-1]["test_accuracy"]) == (1, 1)
    assert "--task lm" in command("generate", "--from", "run", "--prompt", "a").err


def untidy(config):
    """As a Windows editor and a person leave it: a byte-order mark, CRLF, comments, trailing commas."""
    text = re.sub(r"([^{\s])(\n\s*})", r"\1, // the last one\2", json.dumps(json.loads(config), indent=2))
    return ("\ufeff/* mine */\n" + text).replace("\n", "\r\n").encode()


@pytest.mark.parametrize(
    "name",
    [
        *("accelerate_z1", "accelerate_z3_auto", "bing_bert_squad"),
        *("llamafactory_z2", "llamafactory_z3_offload", "pipeline"),
    ],
)
def test_a_public_deepspeed_config_trains_however_it_was_saved(train, shared_data, name):
    clean = shared_data / "deepspeed-configs" / f"{name}.json"
    Path("untidy.json").write_bytes(untidy(clean.read_text()))
    train("clean", "--deepspeed-config", clean, "--steps", 6)
    train("untidy", "--deepspeed-config", "untidy.json", "--steps", 6)
    assert losses("untidy") == losses("clean")
    assert rows("clean")[-1]["val_loss"] < losses("clean")[0]


@pytest.mark.parametrize(
    ("name", "key"),
    [("bing_bert_onebit_adam", "optimizer.type"), ("bing_bert_lamb_seq128", "sparse_attention")],
)
def test_what_deepspeed_itself_dropped_is_refused_by_its_key_and_the_fix_trains(
    train, shared_data, name, key
):
    clean = shared_data / "deepspeed-configs" / f"{name}.json"
    Path("untidy.json").write_bytes(untidy(clean.read_text()))
    for config in (clean, "untidy.json"):
        assert key in train("run", "--deepspeed-config", config, code=2).err
    fixed = json.loads(clean.read_text().replace("OneBitAdam", "Adam"))
    fixed.pop("sparse_attention", None)
    for option in ("freeze_step", "cuda_aware", "comm_backend_name"):
        fixed["optimizer"]["params"].pop(option, None)
    Path("fixed.json").write_text(json.dumps(fixed))
    train("run", "--deepspeed-config", "fixed.json")
    assert rows("run")[-1]["val_loss"] < losses("run")[0]
