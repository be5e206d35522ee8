import shutil

import pytest
import torch
from torch import nn

import accel
from accel.backends import deepspeed
from accel.checkpoint import Checkpoint
from accel.errors import ModelError
from accel.models import build_model, export
from accel.models.builder import ModelBuilder, builder_from_checkpoint, model_builder
from accel.models.config import make_config
from accel.plan.settings import Settings
from accel.testing import run_ranks
from tests.engines import reference
from tests.models.tiny import FAMILY_TASKS, VOCAB, batch_for, sizes, tiny

SAVERS = {"checkpoint_activations": True, "offload_activations": True, "tile_linear": 2}
CASES = [(family, {"task": task}, {}) for family, task in FAMILY_TASKS] + [
    ("gpt2", {"task": "lm", "soft_prompt": 3, "soft_prompt_ids": [4, 5]}, SAVERS),
    ("internlm", {"task": "lm"}, SAVERS),
    ("bert", {"task": "multitask"}, {"checkpoint_activations": True}),
]
ENGINES = {"ddp": {"engine": "ddp"}, "fsdp": {"engine": "fsdp"}, "zero3": {"engine": "deepspeed", "zero": 3}}


def loss_fn(model, batch):
    return model(**batch)


def count(batch):
    by_token = batch["labels"].dim() == 2 and "weights" not in batch
    return int((batch["labels"] != -100).sum()) if by_token else len(batch["labels"])


def train(builder, steps=3, **settings):
    engine = accel.prepare(builder, lr=3e-3, clip=1.0, precision="fp32", **settings)
    batch = batch_for(builder.config.task)
    if "next_sentence" in batch:
        counts = [6.0, 3, 2, 1] if "scores" in batch else [6.0, 3]
        batch["weights"] = (4 / torch.tensor(counts)).expand(4, -1)
    return engine, [float(engine.train_step(engine.shard(batch), loss_fn, count=count)) for _ in range(steps)]


def curves(engine, use_savers=True):
    return [
        train(
            ModelBuilder(make_config(family, **sizes(family, **options))),
            **engine,
            **(savers if use_savers else {}),
        )[1]
        for family, options, savers in CASES
    ]


@pytest.fixture(scope="module")
def single_curves():
    return curves({"backend": "cpu"}, use_savers=False)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_family_and_task_gives_the_single_curve(backend, on_ranks, single_curves, engine):
    for case, actual, expected in zip(
        CASES, on_ranks(curves, 2, ENGINES[engine])[0], single_curves, strict=True
    ):
        assert expected[-1] != pytest.approx(expected[0], rel=3e-4), case
        assert actual == pytest.approx(expected, rel=1e-4), case


def foreign_curves(settings):
    """Of plain and Transformers models, with and without frozen and unused layers."""
    import transformers

    def llama():
        shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=reference.VOCAB, **shape))
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].mlp.requires_grad_(False)
        return model

    def gpt2():
        shape = {
            "n_embd": 8,
            "n_layer": 2,
            "n_head": 2,
            "n_positions": 16,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=reference.VOCAB, **shape, **rates)
        )

    def chain():
        layers = [layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())]
        return nn.Sequential(nn.Embedding(reference.VOCAB, 6), *layers, nn.Linear(6, reference.VOCAB))

    def their_loss(model, batch):
        return reference.token_loss(lambda ids: model(ids).logits, batch)

    losses = dict.fromkeys((reference.Net, chain), reference.token_loss) | dict.fromkeys(
        (llama, gpt2), their_loss
    )
    return [
        reference.train(accel.prepare(reference.seeded(build), **reference.RECIPE, **each), 3, loss_fn)[0]
        for each in settings
        for build, loss_fn in losses.items()
    ]


def test_savers_keep_the_curve_of_a_users_model_on_every_engine(backend, on_ranks):
    settings = [engine | SAVERS for engine in ENGINES.values()]
    settings += [ENGINES["zero3"]]
    settings += [
        ENGINES["zero3"] | {name: SAVERS[name]} for name in ("checkpoint_activations", "tile_linear")
    ]
    expected = foreign_curves([{"backend": "cpu"}]) * len(settings)
    actual = on_ranks(foreign_curves, 2, settings)[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def built_under_zero_init():
    with deepspeed.load("cpu").zero.Init(dtype=torch.bfloat16):
        model = tiny_fresh()
    return model.state_dict(), model.architecture


def tiny_fresh():
    return build_model("gpt2", **sizes("gpt2", soft_prompt=2))


def test_a_model_built_under_zero_init_has_the_same_weights():
    ((weights, architecture),), expected = run_ranks(built_under_zero_init, 1), tiny_fresh()
    torch.testing.assert_close(weights, expected.state_dict(), rtol=0, atol=0)
    assert architecture == expected.architecture


def saved_and_rebuilt(builder, path, frozen):
    engine, _ = train(builder, backend="cpu")
    engine.save(path, frozen=frozen)
    rebuilt = builder_from_checkpoint(builder.config, Checkpoint(path))
    torch.testing.assert_close(rebuilt().state_dict(), engine.state_dict(), rtol=0, atol=0)
    return rebuilt


@pytest.mark.parametrize("base", ["seed", "hugging face", "checkpoint"])
def test_a_saved_soft_prompt_is_kilobytes_and_finds_its_model_again(tmp_path, base):
    given, start = {"from_": str(tmp_path / "base")}, None
    if base == "seed":
        given = {"layers": 2, "hidden": 32, "seq_len": 16}
    elif base == "hugging face":
        export(tiny("gpt2"), tmp_path / "base")
    else:
        start = saved_and_rebuilt(ModelBuilder(make_config("gpt2", **sizes("gpt2"))), tmp_path / "base", True)
    builder = model_builder(Settings(soft_prompt=4, seed=5, **given), vocab_size=VOCAB, start=start)
    rebuilt = saved_and_rebuilt(builder, tmp_path / "prompt", False)
    assert not torch.equal(
        rebuilt.weight("embedding.prompt.vectors"), builder.weight("embedding.prompt.vectors")
    )
    assert sum(path.stat().st_size for path in (tmp_path / "prompt").iterdir()) < 10_000
    assert rebuilt.config.origins == builder.config.origins  # A prompt that starts from this one outlives it.

    if base != "seed":
        shutil.rmtree(tmp_path / "base")
        with pytest.raises(ModelError, match="which is gone"):
            builder_from_checkpoint(builder.config, Checkpoint(tmp_path / "prompt"))
    with pytest.raises(ModelError, match="not a checkpoint of this model"):
        builder_from_checkpoint(tiny("gpt2").config, Checkpoint(tmp_path / "prompt"))
