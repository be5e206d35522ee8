"""Chat fine-tuning and LoRA through the command, against Transformers and peft."""

import json
import os
from pathlib import Path

import pytest
import torch

from accel.checkpoint import Checkpoint
from accel.launchers.cli import main
from accel.launchers.sources import open_model
from accel.testing import run_ranks
from tests.cli.support import losses
from tests.data.chat import TEMPLATES, save_tokenizer, unmarked

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TEMPLATE = unmarked(TEMPLATES["headers and a default system message"])
ANSWER = "the object"
SIZES = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "llama": {"num_key_value_heads": 2, "intermediate_size": 64},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
}


def tuning(family="llama"):
    """Writes a chat model and some conversations, and gives the command that trains on them."""
    torch.manual_seed(0)
    options = {**SIZES, **FAMILIES[family], "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 1}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    model.generation_config.update(do_sample=True, temperature=0.6)
    model.save_pretrained("base")
    save_tokenizer("base", TEMPLATE)
    records = [{"prompt": "what " * (n % 5) + str(n), "completion": ANSWER} for n in range(20)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return [
        "train",
        "--from",
        "base",
        "--task",
        "chat",
        "--data",
        "chats.jsonl",
        "--batch",
        "5",
        "--lr",
        "0.01",
        "--precision",
        "fp32",
    ]


@pytest.fixture(autouse=True)
def quick_and_on_the_host(monkeypatch):
    # save_pretrained imports DeepSpeed, which would settle on a simulator's device for all later tests.
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("accel.launchers.training.session.plot_losses", lambda *args: None)


@pytest.mark.parametrize("flags", [["--lora", 4], []], ids=["lora", "all weights"])
def test_a_model_learns_an_answer_and_stops_after_it(command, flags):
    said = command(*tuning(), *flags, "--steps", 50, "--out", "run")
    assert f"assistant\n«{ANSWER}<|end|>»" in said.out, said.err
    asking = ["--prompt", "what 7", "--temperature", 0]
    assert command("generate", "--from", "run", *asking).out == ANSWER + "\n"
    assert command("generate", "--from", "run", *asking, "--no-chat", "--max-tokens", 1).out.startswith(
        "what 7"
    )
    assert command("export", "--from", "run", "--out", "whole", "--merge").code == 0
    assert command("generate", "--from", "whole", *asking).out == ANSWER + "\n"

    tokenizer = transformers.AutoTokenizer.from_pretrained("whole")
    model = transformers.AutoModelForCausalLM.from_pretrained("whole")
    assert tokenizer.chat_template == TEMPLATE and model.generation_config.temperature == 0.6
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "what 7"}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    reply = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == ANSWER + "<|end|>"


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_and_transformers_compute_the_same_from_the_exports(command, family):
    assert command(*tuning(family), "--lora", 2, "--lora-alpha", 6, "--steps", 3, "--out", "run").code == 0
    assert all(".lora_" in name for name in Checkpoint("run/checkpoints/step-00000003").contents["tensors"])
    for flags in (["--out", "adapter"], ["--out", "merged", "--merge"]):
        assert command("export", "--from", "run", *flags).code == 0
    ids, load = torch.arange(40).view(2, 20), transformers.AutoModelForCausalLM.from_pretrained
    ours = open_model("run").builder().eval()(ids)
    assert not torch.allclose(load("base")(ids).logits, ours, atol=0.1)
    for theirs in (peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), load("merged")):
        torch.testing.assert_close(theirs(ids).logits, ours, atol=1e-4, rtol=1e-4)


LAYOUTS = {
    "ddp": "--engine ddp",
    "fsdp": "--engine fsdp",
    "zero-2": "--zero 2",
    "zero-3": "--zero 3",
    "stages": "--pipeline 2",
    "tensor": "--tensor-parallel 2",
}


def in_every_layout(words):
    pytest.MonkeyPatch().setattr("accel.launchers.training.session.plot_losses", lambda *args: None)
    return [
        main([*words, *flags.split(), "--out", name, "--stop-at", "3"]) for name, flags in LAYOUTS.items()
    ]


def test_lora_gives_one_curve_on_every_engine_and_resumes_on_another(command):
    words = [*tuning(), "--lora", "4", "--steps", "5", "--clip", "1"]
    assert command(*words, "--out", "whole").code == 0
    assert run_ranks(in_every_layout, 2, words, join=False) == [[0] * len(LAYOUTS)] * 2
    for name in LAYOUTS:
        assert command("train", "--resume", "--out", name).code == 0
        assert losses(name) == pytest.approx(losses("whole"), rel=1e-4), name


def test_lora_gives_the_cpus_curve_on_each_backend(command, accelerator):
    words = [*tuning(), "--lora", 4, "--steps", 4]
    for out, backend in (("host", "cpu"), ("device", accelerator.name)):
        assert command(*words, "--backend", backend, "--out", out).code == 0
    assert losses("device") == pytest.approx(losses("host"), rel=1e-4)


def test_an_adapter_outlives_more_training_of_the_run_that_it_came_from(command):
    assert command(*tuning(), "--steps", 1, "--keep", 1, "--split", 1, 0, 0, "--out", "first").code == 0
    words = ["train", "--from", "first", "--task", "chat", "--data", "chats.jsonl", "--lora", 2, "--steps", 2]
    for out, flags in (("whole", []), ("run", ["--stop-at", 1])):
        assert command(*words, "--out", out, *flags).code == 0
    assert command("train", "--resume", "--out", "first", "--steps", 3).code == 0
    assert command("train", "--resume", "--out", "run").code == 0
    assert losses("run") == losses("whole")


def test_what_lora_cannot_do_is_refused(command):
    words = [*tuning(), "--steps", 1]
    Path("mine.jinja").write_text(TEMPLATE.replace("Be kind", "Be bold"))
    assert "Be bold" in command(*words, "--lora", 2, "--chat-template", "mine.jinja", "--out", "run").out
    os.remove("mine.jinja")
    assert "Be bold" in command("train", "--resume", "--out", "run", "--steps", 2).out
    command("export", "--from", "run", "--out", "adapter")
    for more, message in (
        ([*words, "--lora", 2, "--soft-prompt"], "not both"),
        ([*words, "--lora-alpha", 2], "Add --lora"),
        ([*words, "--from", "run", "--lora", 4], "already has adapters of rank 2"),
        (["train", "--resume", "--out", "run", "--lora", 4], "lora was 2 and is now 4"),
        (["generate", "--from", "adapter"], "--merge"),
    ):
        result = command(*more)
        assert result.code == 2 and message in result.err
