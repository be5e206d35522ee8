"""Every engine and world size against a plain torch loop."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

import accel
from tests.engines.launching import on_each_rank
from tests.engines.reference import (
    ENGINES,
    LENGTH,
    RECIPE,
    VOCAB,
    Net,
    batch_at,
    plain_loop,
    seeded,
    token_loss,
    train,
)

STEPS = 20


def transformers_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 12, "n_head": 2, "n_positions": LENGTH, "vocab_size": VOCAB}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **quiet))


def transformers_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


MODELS = {"net": (Net, token_loss), "transformers": (transformers_gpt2, transformers_loss)}
CASES = [("net", engine) for engine in ENGINES] + [
    ("transformers", engine) for engine in ENGINES if engine not in ("ddp-delayed", "fsdp-offload")
]


@cache
def expected(model_name):
    build, loss_fn = MODELS[model_name]
    model = seeded(build)
    return *plain_loop(model, STEPS, loss_fn), model.state_dict()


def run(model_name, engine_name):
    build, loss_fn = MODELS[model_name]
    engine = accel.prepare(build, micro_batch=3, **RECIPE, **ENGINES[engine_name])
    return *train(engine, STEPS, loss_fn), engine.state_dict()


@pytest.mark.parametrize("case", CASES, ids="-".join)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_engine_follows_the_plain_loop(backend, world_size, case):
    losses, norms, weights = expected(case[0])
    assert sum(norm > RECIPE["clip"] for norm in norms) > STEPS / 2
    for got_losses, got_norms, got_weights in on_each_rank(run, world_size, CASES, case, backend):
        assert got_losses == pytest.approx(losses, rel=1e-4)
        assert got_norms == pytest.approx(norms, rel=1e-3)
        # A key's bias has no gradient but rounding noise, which Adam turns into steps.
        compared = {name: weight for name, weight in weights.items() if "c_attn.bias" not in name}
        assert got_weights.keys() == weights.keys()
        torch.testing.assert_close(
            {name: got_weights[name] for name in compared}, compared, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("micro_batch", [None, 1, 5])
def test_one_process_follows_the_plain_loop(accelerator, micro_batch):
    engine = accel.prepare(seeded(), micro_batch=micro_batch, **RECIPE)
    assert train(engine, STEPS)[0] == pytest.approx(expected("net")[0], rel=1e-4)


def tiny_batch(step):
    return batch_at(step, rows=2)


def run_tiny_batch(engine_name):
    # Each rank seeds its own copy differently.
    model = seeded(seed=torch.distributed.get_rank())
    return train(accel.prepare(model, **RECIPE, **ENGINES[engine_name]), 4, batch_at=tiny_batch)[0]


TINY = [("ddp",), ("ddp-delayed",), ("fsdp",), ("zero1",), ("zero3",)]


@pytest.mark.parametrize("case", TINY, ids="-".join)
def test_ranks_with_no_rows_or_nothing_to_count_change_nothing(backend, case):
    losses, _ = plain_loop(seeded(), 4, batch_at=tiny_batch)
    for got in on_each_rank(run_tiny_batch, 3, TINY, case, backend):
        assert got == pytest.approx(losses, rel=1e-4)


RULES = {
    "lamb": {"optimizer": "lamb"},
    "bert-adam": {"optimizer": "bert-adam", "clip": 0},
    "adam": {"optimizer": "adam"},
    "factory": {"optimizer": lambda groups: torch.optim.SGD(groups, momentum=0.9)},
}
SHARDED_RULES = [(rule, engine) for rule in RULES for engine in ("fsdp", "zero1", "zero3")]


def run_rule(rule, engine_name):
    def steep_loss(model, batch):
        # Gradients above norm 1 make BertAdam's per-tensor clipping count.
        return 20 * token_loss(model, batch)

    engine = accel.prepare(Net, **{**RECIPE, **RULES[rule]}, **ENGINES.get(engine_name, {}))
    train(engine, 5, steep_loss)
    return engine.state_dict()


@pytest.mark.parametrize("case", SHARDED_RULES, ids="-".join)
def test_update_rules_are_the_same_on_shards(backend, case):
    whole = run_rule(case[0], "single")
    torch.testing.assert_close(
        on_each_rank(run_rule, 2, SHARDED_RULES, case, backend)[1], whole, atol=2e-5, rtol=0
    )
