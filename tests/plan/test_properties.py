"""What holds of every plan, on seeded random machines, models and requests."""

import re
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import SettingsError
from accel.plan.fit.search import LAYOUT
from accel.plan.layout import stage_blocks
from accel.plan.shape import ModelShape, Parts, Section
from tests.plan.facts import NO_DEEPSPEED, SMALL, cards, cpu, gpt, plan, settings_in, users

MACHINES = [cpu(), cpu(3), cpu(4, NO_DEEPSPEED), cpu(8), cards("16xV100"), cards("2xAscend910A")]
SHAPES = [SMALL, users(SMALL), ModelShape(1000, 1000, 100)]
LARGE = [gpt(3072, 12, 8, 1024, 50257), gpt(4096, 24, 8, 2048, 32000), users(gpt(8192, 6, 8))]
LAYOUTS = {
    "engine": st.sampled_from(["single", "ddp", "apex-ddp", "fsdp", "deepspeed", "model-parallel"]),
    "zero": st.integers(0, 3),
    "offload": st.sampled_from(["none", "optimizer", "parameters", "all"]),
    "pipeline": st.sampled_from([0, 1, 2, 2, 5]),
    "tensor_parallel": st.sampled_from([1, 2, 2, 3]),
    "shards": st.sampled_from([1, 2, 3, 4]),
}
OTHERS = {
    "precision": st.sampled_from(["fp32", "bf16", "fp16", "fp16-master"]),
    "optimizer": st.sampled_from(["adam", "lamb", "bert-adam"]),
    "batch": st.integers(1, 40),
    "micro_batch": st.integers(1, 9),
    "accumulation": st.integers(1, 4),
}


def seeded(examples):
    return settings(derandomize=True, max_examples=examples, deadline=None, database=None)


@st.composite
def requests(draw, options):
    """Few settings at a time, since most requests with many contradict themselves."""
    names = draw(st.sets(st.sampled_from(sorted(options)), max_size=4))
    return {name: draw(options[name]) for name in sorted(names)}


@seeded(500)
@given(st.sampled_from(MACHINES), st.sampled_from(SHAPES), requests(LAYOUTS), requests(OTHERS))
def test_any_request_gives_a_consistent_plan_or_a_fix(machine, shape, layout, others):
    asked = layout | others
    try:
        made = plan(machine, shape, defaults={"batch": 8}, **asked)
    except SettingsError as error:
        assert re.search(r"\. Use (-|\d+ ranks)|with --engine fsdp", str(error))
        return
    assert all(choice.value != "auto" and choice.reason for choice in made.choices.values())
    assert None not in (made.backend, made.eps, made.fuse, made.zero, made.shards)
    mesh = made.mesh
    assert mesh.pipeline * mesh.replicas * mesh.shards * mesh.tensor == machine.world_size
    assert (mesh.shards, mesh.pipeline, mesh.tensor) == (made.shards, made.pipeline, made.tensor_parallel)
    assert mesh.shards == asked.get("shards", mesh.shards)
    assert made.engine == "fsdp" or mesh.shards == 1
    assert made.engine != "single" or machine.world_size == 1
    if mesh.is_split:
        sharded = made.offload != "none" or (made.zero and mesh.data_parallel > 1)
        assert made.engine == ("fsdp" if sharded else "ddp" if mesh.replicas > 1 else "model-parallel")
    for name in ("engine", "zero", "offload"):
        if name in asked and getattr(made, name) != asked[name]:
            assert "in place of" in made.choices[name].reason
    samples = -(-made.batch // made.data_parallel)
    assert made.micro_batch * (made.accumulation - 1) < samples <= made.micro_batch * made.accumulation
    assert made.batch == asked.get("batch", made.batch)
    # What a plan says can be asked for, and gives the same plan.
    again = {name: getattr(made, name) for name in (*LAYOUT, *OTHERS, "optimizer_kernel")}
    assert plan(machine, shape, **again).settings == made.settings


@seeded(150)
@given(
    st.sampled_from([cards("4xV100"), cards("16xV100"), cards("8xAscend910A", deepspeed=NO_DEEPSPEED)]),
    st.sampled_from(LARGE),
    requests(LAYOUTS | {"micro_batch": st.sampled_from([1, 8])}),
)
def test_the_search_keeps_what_was_asked_and_its_advice_fits(machine, shape, asked):
    try:
        made = plan(machine, shape, batch=64, **asked)
    except SettingsError:
        return
    for name in ("pipeline", "tensor_parallel", "shards"):
        assert getattr(made, name) == max(1, asked.get(name, getattr(made, name)))
    again = {name: getattr(made, name) for name in (*LAYOUT, "micro_batch")}
    assert plan(machine, shape, batch=64, **again).memory == made.memory
    if not made.memory.fits:
        advised = settings_in(made.way_to_fit.removeprefix("It fits in").partition(" with ")[2])
        assert plan(machine, shape, batch=64, **asked | advised).memory.has_headroom, made.way_to_fit


@seeded(60)
@given(st.sampled_from(LARGE), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]))
def test_each_doubling_of_the_shards_halves_the_state(shape, stages, tensor):
    def memory(shards):
        split = {"pipeline": stages, "tensor_parallel": tensor, "shards": shards}
        return plan(cards("64xA100"), shape, engine="fsdp", micro_batch=1, accumulation=4, **split).memory

    for fewer, more in pairwise(map(memory, (1, 2, 4))):
        assert more.optimizer == pytest.approx(fewer.optimizer / 2, rel=0.02)
        assert more.peak < fewer.peak
    # The fullest rank holds at least its even share of two fp32 moments.
    assert memory(4).optimizer >= 0.8 * 8 * shape.parameters / (4 * stages * tensor)


@seeded(200)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.integers(0, 120), st.data())
def test_uneven_blocks_are_cut_as_well_as_they_can_be(sizes, head, data):
    stages = data.draw(st.integers(1, len(sizes)))
    parts = Parts(blocks=tuple(map(Section, sizes)), last_stage=Section(head))
    found = stage_blocks(ModelShape(sum(sizes) + head, 0, 0, parts=parts), stages)
    assert len(found) == stages and all(found)
    assert [number for stage in found for number in stage] == list(range(len(sizes)))

    def slowest(cuts):
        return max(sum([*sizes[:-1], sizes[-1] + head][start:stop]) for start, stop in pairwise(cuts))

    every_cut = ((0, *cut, len(sizes)) for cut in combinations(range(1, len(sizes)), stages - 1))
    assert slowest([0, *(stage.stop for stage in found)]) == min(map(slowest, every_cut))
