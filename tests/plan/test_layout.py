from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from accel.plan.layout import MeshShape, stage_blocks
from accel.plan.shape import ModelShape
from tests.plan.facts import cards, cpu, gpt, plan, refusal, said, users


@pytest.mark.parametrize("vocab", [10, 2000, 50_000])
def test_stages_are_as_balanced_as_any_other_cut(vocab):
    for layers in range(1, 9):
        shape = gpt(layers=layers, vocab=vocab)
        model = shape.architecture
        block = model.block_parameters + 2 * model.seq_len * model.hidden

        def slowest(counts, block=block, head=vocab * model.hidden):
            return max(max(counts) * block, counts[-1] * block + head)

        for stages in range(1, layers + 1):
            blocks = stage_blocks(shape, stages)
            assert len(blocks) == stages and all(blocks)
            assert [index for stage in blocks for index in stage] == list(range(layers))
            cuts = ((0, *cut, layers) for cut in combinations(range(1, layers), stages - 1))
            best = min(slowest([end - start for start, end in pairwise(cut)]) for cut in cuts)
            assert slowest([len(stage) for stage in blocks]) == best


@pytest.mark.parametrize(
    ("machine", "shape", "asked", "cause", "fix"),
    [
        (cpu(), gpt(), {"pipeline": 2}, "multiple of 2 ranks", "Use --nproc 2."),
        (cpu(), gpt(), {"pipeline": 2, "tensor_parallel": 2}, "multiple of 4", "Use --nproc 4."),
        (cpu(), gpt(), {"tensor_parallel": 2}, "multiple of 2", "Use --nproc 2."),
        (cpu(4), gpt(), {"pipeline": 3}, "has 4", "--pipeline 4 --tensor-parallel 1, or --nproc 3."),
        (cpu(8), gpt(), {"pipeline": 8}, "the model has 4", "--pipeline 4 --tensor-parallel 1."),
        (cpu(3), gpt(), {"tensor_parallel": 3}, "4 heads", "--tensor-parallel 4 with --nproc 4."),
        (cpu(4), gpt(kv_heads=2), {"tensor_parallel": 4}, "2 key and value heads", "--tensor-parallel 2."),
        (cpu(4), gpt(mlp=102), {"tensor_parallel": 4}, "MLP width of 102", "--tensor-parallel 2."),
        (cards("16xA100"), gpt(heads=16), {"tensor_parallel": 16}, "inside a node", "--tensor-parallel 8."),
        (cpu(4), gpt(), {"shards": 3}, "data-parallel ranks, which is 4", "Use --shards 2."),
        (cpu(4), gpt(), {"shards": 2, "engine": "ddp"}, "cannot run on ddp", "Use --engine fsdp"),
        (cpu(2), ModelShape(9, 9, 9), {"pipeline": 2}, "declares no blocks", "--engine fsdp"),
    ],
)
def test_a_shape_that_cannot_work_is_refused_with_the_nearest(machine, shape, asked, cause, fix):
    message = refusal(machine, shape, **asked)
    assert cause in message
    assert fix in message


def test_the_drawing_shows_which_rank_holds_what():
    text = str(plan(cpu(8), pipeline=2, tensor_parallel=2, batch=16))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "stage 0 embedding + blocks 0-1 [0-1] [2-3]" in lines
    assert "stage 1 blocks 2-3 + head [4-5] [6-7]" in lines
    assert "stage 0" not in str(plan(cpu(8)))


def test_a_large_mesh_is_drawn_in_short():
    text = str(plan(cards("1024xA100"), gpt(layers=64, heads=8), pipeline=16, tensor_parallel=8))
    drawing = next(part for part in text.split("\n\n") if part.startswith("ranks: 16 pipeline × 8 replicas"))
    assert len(drawing.splitlines()) == 11
    assert drawing.splitlines()[-2].endswith("[1016-1023]")


def test_a_model_is_refused_with_what_its_spec_lacks():
    shape = users(gpt())
    shape = replace(shape, parts=replace(shape.parts, no_tensor_parallel="it has no plan for it. Add one."))
    assert "cannot split this model: it has no plan for it. Add one. " in refusal(
        cpu(2), shape, tensor_parallel=2
    )
    assert "stage 1" in str(plan(cpu(2), shape, pipeline=2))


def test_replicas_of_shards_are_drawn_in_rank_order():
    made = plan(cards("32xA100"), pipeline=2, tensor_parallel=2, shards=4)
    assert made.mesh == MeshShape(pipeline=2, replicas=2, shards=4, tensor=2)
    lines = [" ".join(line.split()) for line in str(made).splitlines()]
    assert "stage 0 embedding + blocks 0-1 [0-7] [8-15]" in lines
    assert "stage 1 blocks 2-3 + head [16-23] [24-31]" in lines
    assert made.to_json()["mesh"] == {"pipeline": 2, "replicas": 2, "shards": 4, "tensor": 2}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_deepspeed_config_with_zero_and_autotp_runs_on_fsdp(stage):
    config = {"zero_optimization": {"stage": stage}, "tensor_parallel": {"autotp_size": 2}}
    made = plan(cpu(8), deepspeed_config=config)
    assert (made.engine, made.mesh) == ("fsdp", MeshShape(shards=4, tensor=2))
    assert "zero_optimization.stage" in made.choices["engine"].reason


def test_mics_is_replicas_of_shards():
    def config(stage, size):
        return {"zero_optimization": {"stage": stage, "mics_shard_size": size}}

    made = plan(cpu(8), deepspeed_config=config(3, 4))
    assert (made.engine, made.mesh) == ("fsdp", MeshShape(replicas=2, shards=4))
    assert "mics_shard_size" in refusal(cpu(8), deepspeed_config=config(3, 3))
    for stage, size, engine in ((3, -1, None), (2, 4, None), (3, 4, "deepspeed")):
        made = plan(cpu(8), deepspeed_config=config(stage, size), engine=engine)
        assert made.engine == "deepspeed"
        assert "mics_shard_size in the DeepSpeed config has no effect" in said(made)
