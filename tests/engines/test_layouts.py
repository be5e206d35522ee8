"""accel's own models under pipeline and tensor parallelism, against one process."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

import accel
from tests.engines import layouts
from tests.engines.launching import on_each_rank
from tests.engines.layouts import FAMILIES, MESHES
from tests.engines.reference import batch_at, train

STEPS = 6
LAYOUTS = {
    **MESHES,
    "three-stages": {"pipeline": 3},
    "fsdp": {"engine": "fsdp"},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
}
# Settings of the model, and of the engine.
VARIANTS = {
    "plain": ({}, {}),
    "soft-prompt": ({"soft_prompt": 3}, {}),
    "savers": ({}, {"checkpoint_activations": True, "tile_linear": 2}),
    "lamb": ({}, {"optimizer": "lamb"}),
    "lamb-zero1": ({}, {"optimizer": "lamb", "zero": 1}),
    "fp16-master": ({}, {"precision": "fp16-master", "initial_loss_scale": 64}),
    "bf16": ({}, {"precision": "bf16"}),
}


def every_family(*names):
    return [(family, None, layout, "plain") for layout in names for family in FAMILIES]


CASES = {
    2: [
        *every_family("pipeline", "tensor"),
        *(
            (family, task, layout, variant)
            for layout in ("pipeline", "tensor")
            for family, task, variant in [
                ("gpt2", None, "soft-prompt"),
                ("internlm", None, "savers"),
                ("gpt2", None, "lamb"),
                ("gpt2", None, "fp16-master"),
                ("bert", None, "bf16"),
                ("neox", "classify", "plain"),
                ("bert", "multitask", "plain"),
            ]
        ),
        ("gpt2", None, "fsdp", "soft-prompt"),
        ("bert", "classify", "zero3", "soft-prompt"),
    ],
    3: [("gpt2", None, "three-stages", "plain")],
    4: [
        *every_family("fsdp-tensor", "fsdp-pipeline", "replicas-shards"),
        # Without an engine, the second pair of ranks is a replica.
        *(
            ("gpt2", None, name, variant)
            for name in ("pipeline", "tensor")
            for variant in ("plain", "lamb-zero1")
        ),
        ("internlm", None, "fsdp-tensor", "bf16"),
        ("gpt2", None, "fsdp-pipeline", "fp16-master"),
    ],
    8: [("gpt2", None, "fsdp-pipeline-tensor", "plain")],
}


def run(family, task, layout, variant):
    model, settings = VARIANTS[variant]
    if layout is None:
        settings = {name: value for name, value in settings.items() if name != "zero"} | {"backend": "cpu"}
    engine = layouts.prepare(family, task, model, micro_batch=2, **settings, **LAYOUTS.get(layout, {}))
    layouts.run_to(engine, STEPS // 2, task)
    means, count = layouts.evaluate(engine, task)
    return *layouts.run_to(engine, STEPS, task), means, count


on_one_process = cache(run)


@pytest.mark.parametrize(
    ("world_size", "case"),
    [(size, case) for size, cases in CASES.items() for case in cases],
    ids=lambda value: "-".join(filter(None, value)) if isinstance(value, tuple) else None,
)
def test_layout_follows_one_process(backend, world_size, case):
    check_against_one_process(backend, world_size, CASES[world_size], case)


@pytest.mark.parametrize("case", every_family("zero2"), ids=lambda case: case[0])
def test_zero_2_follows_one_process_although_ranks_give_their_gradients_in_other_orders(backend, case):
    """One row takes other kernels than two do."""
    check_against_one_process(backend, 2, every_family("zero2"), case)


def check_against_one_process(backend, world_size, cases, case):
    family, task, _, variant = case
    losses, norms, means, count = on_one_process(family, task, None, variant)
    tolerance = 0.02 if "16" in variant else 1e-4
    for got in on_each_rank(run, world_size, cases, case, backend):
        assert got[0] == pytest.approx(losses, rel=tolerance)
        assert got[1] == pytest.approx(norms, rel=10 * tolerance)
        assert got[2:] == (pytest.approx(means, rel=tolerance), count)


def loss_from_logits(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"])
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def own_loss(layout):
    engine = layouts.prepare("gpt2", **LAYOUTS.get(layout, {}))
    losses, _ = train(engine, 3, loss_from_logits)
    held = {
        name: tuple(getattr(parameter, "_local_tensor", parameter).shape)
        for name, parameter in engine.model.named_parameters(remove_duplicate=False)
    }
    return losses, held, engine.state_dict()


def launch_own_loss(layout, backend):
    results = on_each_rank(own_loss, 2, [("pipeline",), ("tensor",)], (layout,), backend)
    losses, _, weights = own_loss(None)
    assert results[0][0] == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(results[1][2]["head.weight"], weights["head.weight"], atol=1e-4, rtol=0)
    return [held for _, held, _ in results]


def test_a_stage_holds_only_its_own_blocks(backend):
    first, last = launch_own_loss("pipeline", backend)
    assert not first.keys() & last.keys()
    assert "embedding.tokens.weight" in first and "head.weight" in last
    assert "blocks.0.mlp.up.weight" in first and "blocks.2.mlp.up.weight" in last


def test_tensor_ranks_split_a_vocabulary_that_two_does_not_divide(backend):
    first, second = launch_own_loss("tensor", backend)
    assert (first["head.weight"], second["head.weight"]) == ((19, 32), (18, 32))
    assert first["blocks.0.mlp.down.weight"] == (32, 64)


def many_micro_batches(**settings):
    engine = layouts.prepare("gpt2", micro_batch=1, **settings)
    return train(engine, 2, layouts.loss_fn, batch_at=lambda step: batch_at(step, rows=20))[0]


def in_two_rounds():
    return many_micro_batches(pipeline=2)


def test_a_long_pipeline_step_runs_in_rounds(backend, on_ranks):
    assert on_ranks(in_two_rounds, 2)[0] == pytest.approx(many_micro_batches(), rel=1e-4)


def call_a_stage():
    engine = layouts.prepare("gpt2", pipeline=2)
    with pytest.raises(accel.AccelError) as refusal:
        engine.model(batch_at(0)["input_ids"])
    return str(refusal.value)


def test_calling_one_stage_by_itself_is_refused(backend, on_ranks):
    assert all("train_step" in message for message in on_ranks(call_a_stage, 2))
