"""Transformers' models, and one with its author's spec, on every layout of the mesh against a plain loop."""

from functools import cache

import pytest
import torch

import accel
from accel.parallel.inferred import spec_of
from accel.testing import RankError, run_ranks
from tests.engines import any_models
from tests.engines.any_models import batch_at, build, loss_fn
from tests.engines.launching import on_each_rank
from tests.engines.layouts import MESHES
from tests.engines.reference import RECIPE, count_tokens, plain_loop, train

STEPS = 3
MODELS = ["llama", "llama-tied", "qwen3", "qwen3-tied", "neox", "neox-tied", "own-spec"]
ZERO_WITH_AUTOTP = {"zero_optimization": {"stage": 2}, "tensor_parallel": {"autotp_size": 2}}
LAYOUTS = {
    **MESHES,
    "fsdp": {"engine": "fsdp"},
    "replicas-tensor": {"tensor_parallel": 2, "find_unused_parameters": False},
    "deepspeed-config": {"deepspeed_config": ZERO_WITH_AUTOTP},
    "recomputed": {**MESHES["fsdp-tensor"], "checkpoint_activations": True, "tile_linear": 2},
    **{f"fused-{name}": {**layout, "fuse": True} for name, layout in MESHES.items()},
    "offloaded": {**MESHES["fsdp-pipeline"], "offload": "all"},
}
COMPOSED = ["fsdp-tensor", "fsdp-pipeline", "replicas-shards"]
CASES = {
    2: [
        *((model, layout) for layout in ("tensor", "pipeline") for model in MODELS),
        *((model, layout) for layout in ("tensor", "pipeline") for model in ("lora", "gemma3")),
        *(
            (model, f"fused-{layout}")
            for layout in ("tensor", "pipeline")
            for model in ("qwen3-tied", "lora")
        ),
        ("phi3", "tensor"),
        ("mixtral", "fsdp"),
    ],
    4: [
        *((model, layout) for layout in COMPOSED for model in MODELS),
        ("mixtral", "fsdp"),
        ("lora", "recomputed"),
        ("llama-tied", "fused-fsdp-tensor"),
        ("neox", "fused-fsdp-pipeline"),
        ("llama", "replicas-tensor"),
        ("llama", "deepspeed-config"),
        ("llama-tied", "offloaded"),
    ],
    8: [("own-spec", "fsdp-pipeline-tensor")],
}

# Four ranks are slow, so without --all-sizes each layout takes own-spec and one of Transformers' models.
ONLY_ALL_SIZES = {(model, layout) for layout in COMPOSED for model in MODELS[:-1]} - {
    ("qwen3-tied", "fsdp-tensor"),
    ("neox", "fsdp-pipeline"),
    ("llama", "replicas-shards"),
}


def run(model, layout):
    engine = accel.prepare(build(model), **RECIPE, micro_batch=2, **LAYOUTS[layout])
    curves = train(engine, STEPS, loss_fn, batch_at=batch_at)
    means, _ = engine.eval_step(engine.shard(batch_at(99)), loss_fn, count_tokens)
    replaced = [name for name, module in engine.model.named_modules() if "forward" in vars(module)]
    return *curves, means["loss"], engine.state_dict(), replaced


@cache
def in_plain_torch(name):
    model = build(name)
    curves = plain_loop(model, STEPS, loss_fn, batch_at=batch_at)
    return *curves, loss_fn(model.eval(), batch_at(99)).item(), model.state_dict()


def check(backend, world_size, cases, case):
    losses, norms, validation, weights = in_plain_torch(case[0])
    for got in on_each_rank(run, world_size, cases, case, backend):
        assert got[0] == pytest.approx(losses, rel=1e-4)
        assert got[1] == pytest.approx(norms, rel=1e-3)
        assert got[2] == pytest.approx(validation, rel=1e-4)
        # Adam turns the rounding noise of a gradient that is zero in theory, as a key's bias has, into steps.
        compared = [name for name in weights if not ("key" in name and name.endswith("bias"))]
        assert got[3].keys() == weights.keys()
        for name in compared:
            torch.testing.assert_close(got[3][name], weights[name], atol=2e-3, rtol=0, msg=name)
        assert got[4] == []


@pytest.mark.parametrize(
    ("world_size", "case"),
    [(size, case) for size, cases in CASES.items() for case in cases],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else None,
)
def test_a_layout_follows_the_plain_loop(pytestconfig, backend, world_size, case):
    cases = [
        one for one in CASES[world_size] if one not in ONLY_ALL_SIZES or pytestconfig.getoption("all_sizes")
    ]
    if case not in cases:
        pytest.skip("only with --all-sizes")
    check(backend, world_size, cases, case)


@pytest.mark.accel_requires(host_memory=False)
@pytest.mark.parametrize("layout", COMPOSED)
def test_layouts_compose_on_a_device(backend, layout):
    check(backend, 4, [("own-spec", one) for one in COMPOSED], ("own-spec", layout))


def test_transformers_plans_become_a_spec():
    spec = spec_of(any_models.MODELS["qwen3"]())
    assert (spec.blocks, spec.heads) == ("model.layers", 2)
    assert (spec.first_stage, spec.last_stage) == (["model.embed_tokens"], ["model.norm", "lm_head"])
    assert spec.split["model.layers.*.self_attn.q_norm"] == "per-head"
    assert spec_of(any_models.with_lora()).blocks == "base_model.model.model.layers"


def uses_of_transformers_models():
    """Both in one launch."""
    prompt, model = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 4}, build("lora")
    texts = [model.generate(**prompt)]
    engine = accel.prepare(model, **RECIPE, engine="fsdp")
    texts.append(model.generate(**prompt))
    after_generating = train(engine, STEPS, loss_fn, batch_at=batch_at)[0]

    engine = accel.prepare(build("llama"), spec=spec_of(build("llama")), **RECIPE, **MESHES["tensor"])
    with_spec = train(engine, STEPS, loss_fn, batch_at=batch_at)[0]
    return texts, after_generating, with_spec


def test_generation_under_fsdp_and_a_given_spec_with_the_cache_on():
    for texts, after_generating, with_spec in run_ranks(uses_of_transformers_models, 2, backend="cpu"):
        assert torch.equal(*texts)
        assert after_generating == pytest.approx(in_plain_torch("lora")[0], rel=1e-4)
        assert with_spec == pytest.approx(in_plain_torch("llama")[0], rel=1e-4)


def ask_a_pipeline_for_hidden_states():
    engine = accel.prepare(build("llama"), pipeline=2)
    engine.train_step(batch_at(0), lambda model, batch: model(**batch, output_hidden_states=True).loss)


def test_a_pipeline_refuses_a_call_that_needs_every_layer():
    with pytest.raises(RankError, match="output_hidden_states=True needs all the layers"):
        run_ranks(ask_a_pipeline_for_hidden_states, 2, backend="cpu")
