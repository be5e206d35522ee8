"""A spec that is wrong or missing is refused, and a model with more in it than plain blocks still splits."""

import traceback
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.errors import ModelError
from accel.parallel.state import ModelState
from tests.engines import any_models, layouts
from tests.engines.any_models import Gpt, Layer, batch_at, from_transformers, loss_fn
from tests.engines.launching import on_each_rank
from tests.engines.layouts import MESHES
from tests.engines.reference import LENGTH, RECIPE, VOCAB, Net, plain_loop, seeded, train


def spec_with(**changes):
    return replace(Gpt().model_spec(), **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": "layer"}, "blocks names 'layer'.*Did you mean 'layers'"),
        ({"blocks": "norm"}, "one ModuleList or Sequential"),
        ({"split": {"layers.*.upp": "columns"}}, "Did you mean 'layers.0.up'"),
        ({"split": {"layers.*.up": "colwise"}}, "none of 'columns'"),
        ({"last_stage": ["layers.2.up"]}, "overlaps 'layers.2'"),
    ],
)
def test_a_spec_that_does_not_fit_its_model_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        accel.prepare(Gpt(), spec=spec_with(**changes))


def tied():
    model = Gpt()
    model.head.weight = model.tokens.weight
    return model


@pytest.mark.parametrize(
    ("build", "spec", "step", "missing"),
    [
        (Net, None, "no_pipeline", "with blocks"),
        (Net, None, "no_tensor_parallel", "with split"),
        (Gpt, {"split": {"norm": "columns"}}, "no_tensor_parallel", "norm is a LayerNorm"),
        (tied, {"split": {"tokens": "vocabulary"}}, "no_tensor_parallel", "tokens.weight and head.weight"),
        (partial(any_models.from_transformers, "GPT2"), None, "no_pipeline", "declares no pipeline plan"),
        (
            partial(any_models.from_transformers, "GPT2"),
            None,
            "no_tensor_parallel",
            "no tensor-parallel plan",
        ),
        (
            partial(
                any_models.from_transformers, "Mixtral", num_key_value_heads=2, output_router_logits=True
            ),
            None,
            "no_pipeline",
            "output_router_logits",
        ),
    ],
)
def test_the_planner_is_told_what_is_missing(build, spec, step, missing):
    parts = ModelState(build(), spec=spec and spec_with(**spec)).shape.parts
    assert missing in getattr(parts, step)


def test_the_sections_add_up():
    model = tied()
    parts = ModelState(model).shape.parts
    sections = [*parts.blocks, parts.first_stage, parts.last_stage, parts.tied, parts.every_stage]
    assert sum(one.parameters for one in sections) == sum(one.numel() for one in model.parameters())
    assert (parts.tied.split, parts.every_stage.parameters) == (VOCAB * 16, LENGTH * 16 + 1)


class Fused(nn.Module):
    """All queries, then all keys, then all values, as in nanoGPT."""

    def __init__(self, heads=-1):
        super().__init__()
        self.all, self.out, self.heads = nn.Linear(16, 48), nn.Linear(16, 16), heads

    def forward(self, x):
        q, k, v = (one.unflatten(-1, (self.heads, 4)).transpose(1, 2) for one in self.all(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def with_fused_attention(heads=-1):
    model = Gpt()
    for layer in model.layers:
        layer.attention = Fused(heads)
    return model


def fused_spec(first, second):
    return spec_with(split={"layers.*.attention.all": first, "layers.*.attention.out": second})


class SkipsBlocks(Gpt):
    def forward(self, ids, targets=None):
        x = embedded = self.tokens(ids)
        for layer in self.layers:
            x = layer(x, self.scale)
        logits = self.head(self.norm(x + embedded))
        return logits if targets is None else F.cross_entropy(logits.view(-1, VOCAB), targets.flatten())


def without_per_head():
    return spec_with(split={name: how for name, how in Gpt().model_spec().split.items() if how != "per-head"})


WRONG = {
    "fused": (with_fused_attention, lambda: fused_spec("columns", "rows"), "tensor", "gives another result"),
    "counted": (
        partial(with_fused_attention, 4),
        lambda: fused_spec("columns", "rows"),
        "tensor",
        "fewer heads",
    ),
    "per-head": (Gpt, without_per_head, "tensor", "query_norm.bias is whole on each tensor rank"),
    "incomplete-plan": (
        partial(from_transformers, "Cohere", use_qk_norm=True),
        lambda: None,
        "tensor",
        "declares",
    ),
    "no-spec": (Net, lambda: None, "pipeline", "pipeline=2 cannot split this model"),
    "heads": (Gpt, lambda: spec_with(heads=3), "tensor", "3 key and value heads"),
    "headless": (Gpt, lambda: spec_with(headless={}), "pipeline", "headless="),
    "skip": (SkipsBlocks, lambda: None, "pipeline", "skip connection"),
    "layer-outputs": (
        partial(from_transformers, "Llama", output_hidden_states=True),
        lambda: None,
        "pipeline",
        "needs all the layers",
    ),
}
# These are found by one stage, whose error ends the job.
ON_ONE_STAGE = ("headless", "skip")


def train_wrong(name):
    build, spec, layout, _ = WRONG[name]
    train(accel.prepare(seeded(build), spec=spec(), **MESHES[layout]), 1, loss_fn, batch_at=batch_at)


def refusal(name):
    with pytest.raises(accel.AccelError) as raised:
        train_wrong(name)
    return str(raised.value)


@pytest.mark.parametrize("name", WRONG)
def test_a_split_that_would_compute_something_else_is_refused(name):
    if name in ON_ONE_STAGE:
        with pytest.raises(Exception) as raised:
            accel.testing.run_ranks(train_wrong, 2, name, backend="cpu")
        messages = ["".join(traceback.format_exception(raised.value))]
    else:
        messages = on_each_rank(refusal, 2, [(one,) for one in WRONG if one not in ON_ONE_STAGE], (name,))
    assert all(WRONG[name][3] in message for message in messages)


class Unusual(Layer):
    """Batch norm, an expert that only some samples use, and a tuple for an output."""

    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(LENGTH)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x, scale, chosen):
        x = super().forward(self.statistics(x), scale)
        for number, expert in enumerate(self.experts):
            if (chosen == number).any():
                x = x + expert(x) * (chosen == number)[:, None, None]
        return x, None


class UnusualGpt(Gpt):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Unusual() for _ in range(2))

    def forward(self, ids, targets=None):
        x = self.tokens(ids) + self.positions
        for layer in self.layers:
            x = layer(x, self.scale, ids[:, 0] % 2)[0]
        logits = self.head(self.norm(x))
        return logits if targets is None else F.cross_entropy(logits.view(-1, VOCAB), targets.flatten())


def sorted_batch(step):
    """Each half of the samples uses one expert."""
    batch = {name: column[2:6].clone() for name, column in batch_at(step).items()}
    batch["input_ids"][:, 0] = torch.tensor([2, 4, 3, 5])
    return batch


def fill(name, tensor):
    nn.init.normal_(tensor, std=0.3)


def on_meta():
    with torch.device("meta"):
        return Gpt()


def initialised():
    """The weights that any layout must start from."""
    model = Gpt()
    model.load_state_dict(
        accel.prepare(on_meta(), spec=spec_with(initialise=fill), backend="cpu").state_dict()
    )
    return model


GATHERED = partial(fused_spec, "columns-gathered", "rows-scattered")
# The model and its spec, the same model for the plain loop, and the batches.
RIGHT = {
    "unusual": (partial(seeded, UnusualGpt), lambda: None, None, sorted_batch),
    "gathered": (partial(seeded, with_fused_attention), GATHERED, None, batch_at),
    "meta": (on_meta, lambda: spec_with(initialise=fill), initialised, batch_at),
}
RIGHT_CASES = [
    ("unusual", "fsdp-tensor"),
    ("unusual", "fsdp-pipeline"),
    ("unusual", "replicas-shards"),
    ("gathered", "fsdp-tensor"),
    ("meta", "fsdp-pipeline"),
]


def train_right(name, layout):
    build, spec, _, batches = RIGHT[name]
    # Batch norm's statistics are over one micro-batch from each rank.
    engine = accel.prepare(build(), spec=spec(), **RECIPE, **MESHES[layout], micro_batch=4)
    return train(engine, 3, loss_fn, batch_at=batches)[0], engine.state_dict()


@pytest.mark.parametrize("case", RIGHT_CASES, ids="-".join)
def test_more_than_plain_blocks_follows_the_plain_loop(case):
    build, _, whole, batches = RIGHT[case[0]]
    model = (whole or build)()
    losses, _ = plain_loop(model, 3, loss_fn, batch_at=batches)
    for got, weights in on_each_rank(train_right, 4, RIGHT_CASES, case):
        assert got == pytest.approx(losses, rel=1e-4)
        for name, buffer in model.named_buffers():
            torch.testing.assert_close(weights[name], buffer, atol=1e-3, rtol=1e-3)


def test_a_model_on_the_meta_device_needs_initialise():
    with pytest.raises(ModelError, match=r"no values yet.*initialise"):
        accel.prepare(on_meta())


class Traffic(TorchDispatchMode):
    """The bytes that go into DTensor's collectives."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if operator.namespace == "_c10d_functional" and (
            "all_" in operator.name() or "scatter" in operator.name()
        ):
            self.bytes += args[0].nbytes
        return operator(*args, **(kwargs or {}))


def bytes_for_each_element(name):
    sent, batch = [], {"input_ids": torch.ones(4, 8, dtype=torch.long)}
    for layers in (1, 2):
        if name == "Llama":
            model, hidden = any_models.from_transformers(name, num_hidden_layers=layers), 16
        else:
            model, hidden = layouts.builder(name, layers=layers), 32
        engine = accel.prepare(model, tensor_parallel=2, precision="bf16")
        with Traffic() as traffic:
            engine.train_step(batch, lambda model, batch: model(**batch, labels=batch["input_ids"]))
        sent.append(traffic.bytes)
    return (sent[1] - sent[0]) / (4 * 8 * hidden)


SENDERS = [(name,) for name in (*layouts.FAMILIES, "Llama")]


@pytest.mark.parametrize("case", SENDERS, ids="".join)
def test_tensor_parallelism_in_bf16_sends_8_bytes_for_each_hidden_element_and_block(case):
    assert on_each_rank(bytes_for_each_element, 2, SENDERS, case) == [8, 8]
