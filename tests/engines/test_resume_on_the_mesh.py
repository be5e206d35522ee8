"""A checkpoint of each layout of the mesh resumes on one process and under ZeRO 3, and the reverse."""

from functools import cache

import pytest

import accel
from accel.testing import run_ranks
from tests.engines.any_models import batch_at, build, loss_fn
from tests.engines.layouts import MESHES
from tests.engines.reference import RECIPE, plain_loop, train

STOP, END = 2, 4
LAYOUTS = {**MESHES, "single": {}, "zero3": {"zero": 3}}
WHOLE = {1: ["single"], 2: ["zero3"]}
SPLIT = {2: ["tensor", "pipeline"], 4: ["fsdp-tensor", "fsdp-pipeline", "replicas-shards"]}


def save_and_resume(model, layouts, folder, sources):
    curves = {}
    for layout in layouts:
        engine = accel.prepare(build(model), **RECIPE, **LAYOUTS[layout])
        train(engine, STOP, loss_fn, batch_at=batch_at)
        engine.save(folder / layout)
        for source in sources:
            # Only the checkpoint can put these right.
            for buffer in engine.model.buffers():
                buffer.mul_(2 if model == "own-spec" else 1)
            engine.load(folder / source)
            curves[source, layout] = train(engine, END, loss_fn, batch_at=batch_at)[0]
    return curves


def names(groups):
    return [name for group in groups.values() for name in group]


@cache
def all_curves(model, folder):
    folder.mkdir(exist_ok=True)
    curves = {}
    for groups, sources in [(WHOLE, []), (SPLIT, names(WHOLE)), (WHOLE, names(SPLIT))]:
        for size, layouts in groups.items():
            curves |= run_ranks(
                save_and_resume, size, model, layouts, folder, sources, backend="cpu", timeout=600
            )[0]
    return plain_loop(build(model), END, loss_fn, batch_at=batch_at)[0][STOP:], curves


@pytest.mark.parametrize("whole", names(WHOLE))
@pytest.mark.parametrize("split", names(SPLIT))
@pytest.mark.parametrize("model", ["own-spec", "llama-tied"])
def test_it_resumes_in_both_directions(tmp_path_factory, pytestconfig, model, split, whole):
    if model != "own-spec" and not pytestconfig.getoption("all_sizes"):
        pytest.skip("only with --all-sizes")
    expected, curves = all_curves(model, tmp_path_factory.getbasetemp() / f"mesh-{model}")
    assert curves[split, whole] == pytest.approx(expected, rel=1e-4)
    assert curves[whole, split] == pytest.approx(expected, rel=1e-4)
