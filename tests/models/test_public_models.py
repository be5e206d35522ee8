"""Published weights against Transformers. Run with -s to see the differences."""

import shutil

import pytest
import torch
import transformers

from accel.models import export, from_pretrained, generate

TEXTS = [
    "The capital of France is",
    "In 1905 a clerk at the patent office in Bern published four papers that",
    "Once",
]


def difference(actual, expected, keep):
    """Relative to the largest logit, over real tokens."""
    return ((actual - expected)[keep == 1].abs().max() / expected[keep == 1].abs().max()).item()


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M",
        "google-bert/bert-base-uncased",
    ],
)
@pytest.mark.filterwarnings("error:.*freshly initialised")
@torch.no_grad()
def test_logits_greedy_text_and_export(hub_model, tmp_path, name):
    folder = hub_model(name)
    model = from_pretrained(name)
    generates = model.config.task == "lm"
    auto = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForMaskedLM
    reference = auto.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    batch = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")
    ids, keep = batch["input_ids"], batch["attention_mask"]
    expected = reference(ids, attention_mask=keep).logits
    found = difference(model(ids, keep), expected, keep)
    print(f"\n{name}: {found:.1e}")
    assert found < 1e-4

    if generates:
        left = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
        texts = reference.generate(**left, max_new_tokens=6, do_sample=False)[:, -6:].tolist()
        prompts = tokenizer(TEXTS)["input_ids"]
        assert generate(model, prompts, max_tokens=6, temperature=0) == texts
        assert generate(model, prompts, max_tokens=6, temperature=0, cache=False) == texts

    out = tmp_path / "export"
    export(model, out)
    assert torch.equal(auto.from_pretrained(out)(ids, attention_mask=keep).logits, expected)
    assert (
        transformers.AutoTokenizer.from_pretrained(out)(TEXTS)["input_ids"] == tokenizer(TEXTS)["input_ids"]
    )
    weights = model.state_dict()
    assert all(torch.equal(value, weights[key]) for key, value in from_pretrained(out).state_dict().items())
    shutil.rmtree(out)
