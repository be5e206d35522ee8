"""Models give the same results whether or not the backend takes their blocks whole."""

import pytest
import torch

from accel.backends.cpu import block
from accel.backends.kernel_checks import unchecked
from accel.models import build_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")

COLUMNS = torch.arange(24)
MASKS = {
    "none": None,
    "right": torch.tensor([[24], [5], [17]]) > COLUMNS,
    "holes": (torch.tensor([[1], [2], [3]]) != COLUMNS % 5),
}


@pytest.fixture
def fused_calls(monkeypatch):
    calls, run = [], block.run
    monkeypatch.setattr(block, "run", lambda *arguments: (calls.append(arguments[0]), run(*arguments)))
    # The check before first use would be two more calls.
    with unchecked():
        yield calls


def model_and_batch(family, mask=None, **options):
    model = build_model(family, layers=2, hidden=16, heads=2, seq_len=24, vocab_size=30, **options)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    ids, labels = torch.randint(30, (2, 3, 24))
    labels = labels if mask is None else labels.masked_fill(~mask, -100)
    return model, {"input_ids": ids, "attention_mask": mask, "labels": labels}


def outcome(model, batch):
    loss = model(**batch)["loss"]
    return [loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("family", "prompt"), [("gpt2", 0), ("gpt2", 3), ("bert", 0)])
def test_same_loss_and_gradients_as_layer_by_layer(family, prompt, mask, fused_calls):
    model, batch = model_and_batch(family, MASKS[mask], soft_prompt=prompt)
    fused = outcome(model, batch)
    assert fused_calls == ["block_forward"] * 2 + ["block_backward"] * 2
    for each in model.blocks:
        each.mlp.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(fused, outcome(model, batch))
    assert len(fused_calls) == 4


def test_label_on_a_padded_position_keeps_that_key_hidden(fused_calls):
    model, batch = model_and_batch("bert", MASKS["right"])
    batch["labels"][1, 20] = 3
    logits = model(batch["input_ids"], batch["attention_mask"])
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    torch.testing.assert_close(model(**batch)["loss"], expected)
    assert not fused_calls


CHANGES = {
    "forward hook": lambda b: b.attention.qkv.register_forward_hook(lambda *_: None),
    "pre-hook": lambda b: b.mlp_norm.register_forward_pre_hook(lambda *_: None),
    "backward hook": lambda b: b.mlp.down.register_full_backward_hook(lambda *_: None),
    "other forward": lambda b: setattr(b.mlp, "forward", torch.tanh),
    "other module": lambda b: setattr(b.mlp, "up", torch.nn.Sequential(b.mlp.up)),
    "no bias": lambda b: setattr(b.mlp.up, "bias", None),
    "dropout": lambda b: setattr(b, "dropout", 0.1),
    "attention dropout": lambda b: setattr(b.attention, "dropout", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_altered_block_runs_layer_by_layer(change, fused_calls):
    model, batch = model_and_batch("gpt2")
    CHANGES[change](model.blocks[1])
    model(**batch)
    assert fused_calls == ["block_forward"]


def test_global_hook_sees_every_layer():
    model, batch = model_and_batch("gpt2")
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(**batch)
    assert model.blocks[0].mlp.up in seen
