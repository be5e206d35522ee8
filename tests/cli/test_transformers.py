"""The commands on models that run as Transformers' own classes, against plain Transformers and peft."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from accel.launchers.cli import main
from accel.launchers.sources import open_model
from accel.launchers.tasks.base import Task
from accel.testing import run_ranks
from tests.cli.support import losses
from tests.data.chat import TEMPLATES, save_tokenizer, unmarked
from tests.models.folders import edit_config, saved

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
load = transformers.AutoModelForCausalLM.from_pretrained

IDS = torch.arange(3, 43).view(2, 20)
ANSWER = "the object"
PLAIN_ADAM = [
    "--optimizer",
    "adam",
    "--weight-decay",
    0,
    "--clip",
    0,
    "--schedule",
    "constant",
    "--warmup",
    0,
]


@pytest.fixture(autouse=True)
def quick_and_on_the_host(monkeypatch):
    # save_pretrained imports DeepSpeed, which would settle on a simulator's device for all later tests.
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("accel.launchers.training.session.plot_losses", lambda *args: None)


@pytest.fixture
def batches(monkeypatch):
    """The training batches of the runs in this process, by their positions."""
    seen, train_batch = {}, Task.train_batch
    monkeypatch.setattr(Task, "train_batch", lambda *args: seen.setdefault(args[1], train_batch(*args)))
    return seen


def tuning(name, task="lm", **options):
    """Writes a model and data, and gives the model and the command that trains it."""
    reference = saved(name, "base", vocab_size=320, **options)
    save_tokenizer("base", unmarked(TEMPLATES["headers and a default system message"]))
    if task == "chat":
        records = [{"prompt": "what " * (n % 5) + str(n), "completion": ANSWER} for n in range(20)]
    else:
        records = [{"text": f"{n} squared is {n * n}"} for n in range(80)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = f"train --from base --task {task} --data data.jsonl --batch 4 --lr 0.01 --precision fp32"
    return reference, [*words.split(), *(["--seq-len", "24"] if task == "lm" else [])]


def plain_loss(model, batch):
    """Each document, or else each row, goes through the model alone."""
    total = 0
    documents = batch.get("document_ids", torch.zeros_like(batch["input_ids"]))
    for ids, labels, numbers in zip(batch["input_ids"], batch["labels"], documents, strict=True):
        for own in (numbers == number for number in numbers.unique()):
            total = total + F.cross_entropy(model(ids[own][None]).logits[0], labels[own], reduction="sum")
    return total / (batch["labels"] != -100).sum()


@pytest.mark.parametrize(
    ("name", "task", "flags"),
    [
        ("qwen3", "lm", []),
        ("qwen3", "lm", ["--no-fuse"]),
        ("qwen3", "lm", ["--separate-documents"]),
        ("llama3", "lm", ["--separate-documents", "--no-fuse"]),
        ("llama3", "chat", []),
        ("glm4_moe", "lm", []),
        ("mamba", "lm", []),
        ("trocr", "lm", []),
        ("neox", "lm", ["--model", "transformers"]),
    ],
    ids=str,
)
def test_the_curve_and_the_export_are_those_of_a_plain_loop(command, batches, name, task, flags):
    reference, words = tuning(name, task)
    said = command(
        *words, *flags, *PLAIN_ADAM, "--betas", 0.9, 0.999, "--eps", 1e-3, "--steps", 3, "--out", "run"
    )
    assert f"model: Transformers' {type(reference).__name__}: 2 layers" in said.out, said.err
    if "--separate-documents" in flags:
        assert batches[0]["document_ids"].max() > 0

    optimizer, expected = torch.optim.Adam(reference.parameters(), 0.01, eps=1e-3), []
    for position in (0, 4, 8):
        optimizer.zero_grad()
        loss = plain_loss(reference, batches[position])
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses("run") == pytest.approx(expected, rel=1e-4)
    assert command("export", "--from", "run", "--out", "whole").code == 0
    logits = load("whole")(IDS).logits
    assert torch.equal(logits, open_model("run").builder().eval()(IDS).logits)
    torch.testing.assert_close(logits, reference(IDS).logits, atol=1e-3, rtol=1e-3)


def test_it_learns_an_answer_and_stops_after_it(command):
    assert command(*tuning("qwen3", "chat")[1], "--steps", 40, "--out", "run").code == 0
    assert command("export", "--from", "run", "--out", "whole").code == 0
    for source in ("run", "whole"):
        asked = command("generate", "--from", source, "--prompt", "what 7", "--temperature", 0)
        assert asked.out == ANSWER + "\n", asked.err
    tokenizer = transformers.AutoTokenizer.from_pretrained("whole")
    question = [{"role": "user", "content": "what 7"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    reply = load("whole").generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == ANSWER + "<|end|>"


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "glm4_moe"])
def test_peft_and_transformers_compute_the_same_from_loras_exports(command, name):
    reference, words = tuning(name)
    said = command(*words, "--lora", 2, "--lora-alpha", 6, "--steps", 3, "--out", "run")
    assert said.code == 0, said.err
    for flags in (["--out", "adapter"], ["--out", "merged", "--merge"]):
        assert command("export", "--from", "run", *flags).code == 0
    model = open_model("run").builder().eval()
    assert all((".lora_" in key) == one.requires_grad for key, one in model.named_parameters())
    ours = model(IDS).logits
    assert not torch.allclose(reference(IDS).logits, ours, atol=0.1)
    for theirs in (peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), load("merged")):
        torch.testing.assert_close(theirs(IDS).logits, ours, atol=1e-4, rtol=1e-4)


def test_a_run_outlives_its_source_and_starts_another(command):
    words = [*tuning("glm4_moe")[1], "--steps", 4]
    assert command(*words, "--out", "whole").code == 0
    assert command(*words, "--out", "run", "--stop-at", 2).code == 0
    edit_config(Path("base"), rms_norm_eps=0.5)
    assert "rms_norm_eps in config.json was 1e-05" in command("train", "--resume", "--out", "run").err
    shutil.rmtree("base")
    assert "its own copy" in command("train", "--resume", "--out", "run").err
    assert losses("run") == losses("whole")

    assert command(*words, "--from", "run", "--lora", 2, "--lr", 1e-9, "--out", "next").code == 0
    first, second = (open_model(run).builder().eval()(IDS).logits for run in ("run", "next"))
    torch.testing.assert_close(second, first)


def test_the_plan_needs_only_the_config(command):
    reference, _ = tuning("glm4_moe")
    Path("base/model.safetensors").unlink()
    short, long = (
        json.loads(command("plan", "--from", "base", "--for", "8xA100", "--seq-len", n, "--json").out)
        for n in (8, 64)
    )
    assert short["memory"] != long["memory"]
    assert f"{reference.num_parameters():,}" in command("plan", "--from", "base").out


LAYOUTS = {
    "fsdp": "--engine fsdp",
    "zero-3": "--zero 3",
    "stages": "--pipeline 2",
    "tensor": "--tensor-parallel 2",
}


def in_every_layout(commands):
    pytest.MonkeyPatch().setattr("accel.launchers.training.session.plot_losses", lambda *args: None)
    return [
        main([*words, *flags.split(), "--out", f"{kind}-{name}", "--stop-at", "2"])
        for kind, words in commands.items()
        for name, flags in LAYOUTS.items()
    ]


def test_every_layout_gives_one_curve_and_resumes_on_one_process(command):
    words = [*tuning("qwen3")[1], "--steps", "3", "--clip", "1"]
    commands = {"full": [*words, "--separate-documents"], "lora": [*words, "--lora", "4"]}
    assert run_ranks(in_every_layout, 2, commands, join=False) == [[0] * 2 * len(LAYOUTS)] * 2
    for kind, words in commands.items():
        assert command(*words, "--out", kind).code == 0
        for name in LAYOUTS:
            assert command("train", "--resume", "--out", f"{kind}-{name}").code == 0
            assert losses(f"{kind}-{name}") == pytest.approx(losses(kind), rel=1e-4), (kind, name)


def test_each_backend_gives_the_cpus_curve(command, accelerator):
    words = [*tuning("qwen3")[1], "--steps", 3]
    assert command(*words, "--out", "host").code == 0
    assert command(*words, "--out", "device", "--backend", accelerator.name).code == 0
    assert losses("device") == pytest.approx(losses("host"), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "flags", "changes", "message"),
    [
        ("qwen3", ["--soft-prompt", 4], {}, "no place for --soft-prompt"),
        ("qwen3", ["--task", "classify"], {}, "--task lm or chat, and not classify"),
        ("qwen3", ["--seq-len", 65], {}, "--seq-len 64 or less"),
        ("qwen3", ["--layers", 3], {}, "Drop --layers"),
        ("qwen3", ["--model", "neox"], {}, "Drop --model"),
        ("qwen3", ["--lora", 33], {}, "above the model's width"),
        ("qwen3", [], {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
        ("qwen3", [], {"quantization_config": {"bits": 4}}, "quantised"),
        ("qwen3", [], {"model_type": "roberta"}, "not a causal language model"),
        ("qwen3", [], {"model_type": "bart"}, "not a causal language model"),
        ("qwen3", [], {"model_type": "bert-generation"}, "not a causal language model"),
        ("qwen3", [], {"model_type": "vit"}, "not a causal language model"),
        ("mamba", ["--separate-documents"], {}, "Drop --separate-documents"),
        ("trocr", ["--separate-documents"], {}, "Drop --separate-documents"),
        ("mamba", ["--dropout", 0.1], {}, "has no dropout"),
        ("mamba", ["--lora", 2], {}, "Drop --lora"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_a_run_is_made(command, name, flags, changes, message):
    words = tuning(name)[1]
    edit_config(Path("base"), **changes)
    refused = command(*words, *flags, "--out", "run")
    assert refused.code == 2 and message in refused.err
    assert not Path("run").exists()
