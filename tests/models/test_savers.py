import copy

import pytest
import torch
import transformers
from torch import nn

from accel.models import build_model
from accel.parallel.blocks import find_blocks
from accel.parallel.parallelize import wrap_blocks
from accel.parallel.recompute import Recomputation
from accel.parallel.state import ModelState
from accel.plan.settings import Settings
from tests.models.tiny import FAMILIES, VOCAB, assert_same, batch_for, gradients, moved, sizes, tiny

CHECKPOINT, OFFLOAD, TILE = (
    {"checkpoint_activations": True},
    {"offload_activations": True},
    {"tile_linear": 3},
)
ALL = CHECKPOINT | OFFLOAD | TILE
each_saver = pytest.mark.parametrize("savers", [CHECKPOINT, OFFLOAD, TILE, ALL], ids="+".join)


def apply_savers(model, settings, hw):
    wrap_blocks(ModelState(model), settings, hw, Recomputation())


def with_savers(model, savers, hw):
    model = copy.deepcopy(model)
    apply_savers(model, Settings(**savers), hw)
    return model


def assert_gradients_unchanged(model, savers, hw, loss_of):
    results = []
    for variant in (with_savers(model, savers, hw), model):
        hw.manual_seed(0)
        results.append(
            (gradients(variant, loss_of(variant)), {k: v.cpu() for k, v in variant.named_buffers()})
        )
    assert_same(*results)


def calls(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    return seen


@each_saver
@pytest.mark.parametrize("family", FAMILIES)
def test_our_families_keep_their_gradients_even_with_dropout(accelerator, family, savers):
    model = tiny(family, dropout=0.2).to(accelerator.device)
    batch = moved(batch_for(model.config.task), accelerator.device)
    assert_gradients_unchanged(model, savers, accelerator, lambda model: model(**batch)["loss"])


def their_model(name):
    kind = getattr(transformers, name)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    torch.manual_seed(0)
    # Tiles draw an MLP's own dropout in another order.
    return kind(kind.config_class(vocab_size=VOCAB, resid_pdrop=0.0, **shape))


@pytest.mark.parametrize("savers", [CHECKPOINT, ALL], ids="+".join)
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
def test_a_transformers_model_keeps_its_gradients(accelerator, name, savers):
    model, batch = their_model(name).to(accelerator.device), moved(batch_for("lm"), accelerator.device)
    assert_gradients_unchanged(model, savers, accelerator, lambda model: model(**batch).loss)


@pytest.mark.parametrize(
    ("version", "uses_theirs"), [("4.34.1", False), ("4.35.0.dev0", True), ("5.1.0", True)]
)
def test_every_version_of_transformers_recomputes(monkeypatch, accelerator, version, uses_theirs):
    model, batch = (
        their_model("LlamaForCausalLM").to(accelerator.device),
        moved(batch_for("lm"), accelerator.device),
    )
    expected = gradients(model, model(**batch).loss)
    monkeypatch.setattr("transformers.__version__", version)
    apply_savers(model, Settings(**CHECKPOINT), accelerator)
    seen = calls(model.model.layers[0].mlp)
    assert_same(gradients(model, model(**batch).loss), expected)
    assert len(seen) == 2 and model.model.layers[0].gradient_checkpointing == uses_theirs


def residual_net():
    def block():
        return nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.ReLU(inplace=True), nn.Linear(7, 6))

    return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), block(), block())


def flat_net():
    return nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(6, 6), nn.ReLU(inplace=True))))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8), 2, enable_nested_tensor=False)


@each_saver
@pytest.mark.parametrize("build", [residual_net, flat_net, encoder])
def test_a_plain_model_keeps_its_gradients_and_running_statistics(accelerator, build, savers):
    torch.manual_seed(0)
    model, x = build().to(accelerator.device), torch.randn(5, 6).to(accelerator.device)
    assert_gradients_unchanged(model, savers, accelerator, lambda model: (model(x) * x).sum())


@pytest.mark.parametrize(
    ("build", "inner"), [(residual_net, "1.0"), (flat_net, "2"), (encoder, "layers.0.linear1")]
)
def test_a_plain_model_is_recomputed_once_however_often_it_is_prepared(accelerator, build, inner):
    model = with_savers(with_savers(build(), CHECKPOINT, accelerator), CHECKPOINT, accelerator)
    seen = calls(model.get_submodule(inner))
    model(torch.randn(5, 6)).sum().backward()
    assert len(seen) == 2


def test_a_saver_that_can_do_little_says_so(accelerator):
    with pytest.warns(UserWarning, match="no repeated blocks"):
        with_savers(nn.Linear(2, 2), CHECKPOINT, accelerator)
    with pytest.warns(UserWarning, match="no linear layer"):
        with_savers(nn.Conv1d(2, 2, 1), TILE, accelerator)


def test_tiles_run_an_mlp_on_a_share_of_the_tokens(accelerator):
    ours, theirs = (
        with_savers(model, TILE, accelerator) for model in (tiny("gpt2"), their_model("GPT2Model"))
    )
    for model, layer in ((ours, ours.blocks[0].mlp.up), (theirs, theirs.h[0].mlp.c_fc)):
        seen = calls(layer)
        model(torch.ones(2, 5, dtype=torch.long))
        assert [shape[0] for shape in seen] == [4, 3, 3]


def test_tiles_under_autocast_keep_the_gradients(accelerator):
    model = tiny("gpt2").to(accelerator.device)
    batch, results = moved(batch_for("lm"), accelerator.device), []
    for variant in (with_savers(model, ALL, accelerator), model):
        with accelerator.autocast("fp16"):
            loss = variant(**batch)["loss"]
        results.append(gradients(variant, loss))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)


@pytest.mark.accel_requires(host_memory=False)
@pytest.mark.parametrize(("savers", "share"), [(CHECKPOINT, 0.3), (OFFLOAD, 0.1), (TILE, 0.7)], ids=str)
def test_each_saver_leaves_less_on_the_device_after_the_forward_pass(accelerator, savers, share):
    model = tiny("gpt2", layers=4, hidden=64).to(accelerator.device)
    ids, held = torch.ones(16, 16, dtype=torch.long, device=accelerator.device), []
    model(ids)
    for variant in (with_savers(model, savers, accelerator), model):
        before = accelerator.memory_allocated()
        loss = variant(ids, labels=ids)["loss"]
        held.append(accelerator.memory_allocated() - before)
        del loss
    assert held[0] < share * held[1]


def test_find_blocks():
    with torch.device("meta"):
        ours, llama = build_model("bert", **sizes("bert", layers=1)), their_model("LlamaForCausalLM")
    net, stack = residual_net(), encoder()
    nested = nn.ModuleList([nn.ModuleList([net, nn.ReLU()]), nn.ModuleDict({"inner": stack}), net])
    assert find_blocks(ours) == list(ours.blocks)
    assert find_blocks(llama) == list(llama.model.layers)
    assert find_blocks(net) == list(net)[1:]
    assert find_blocks(nested) == [net, *stack.layers]
    assert find_blocks(nn.Linear(2, 2)) == []
