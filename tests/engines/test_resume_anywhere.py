"""A run saved under any layout goes on under any other."""

import pytest

from accel.testing import run_ranks
from tests.engines import layouts

# World size, backend and settings.
LAYOUTS = {
    "single": (1, "cpu", {}),
    "ddp": (2, "cpu", {"engine": "ddp"}),
    "fsdp": (2, "cpu", {"engine": "fsdp"}),
    "zero1": (2, "cpu", {"zero": 1}),
    "zero3": (3, "cpu", {"zero": 3}),
    "pipeline": (2, "cpu", {"pipeline": 2}),
    "tensor": (2, "cpu", {"tensor_parallel": 2}),
    "sim-npu": (1, "sim-npu", {}),
}
SCHEDULE = {"schedule": "cosine", "warmup": 4, "steps": 14}
STOP, END = 10, 14


def start(name, dropout=0.0):
    return layouts.prepare("gpt2", model={"dropout": dropout}, **SCHEDULE, **LAYOUTS[name][2])


def save_each(names, folder):
    """Each layout's curve from the stop to the end, with dropout, uninterrupted."""
    curves = {}
    for name in names:
        for dropout in (0.0, 0.1):
            engine = start(name, dropout)
            layouts.run_to(engine, STOP)
            engine.save(folder / f"{name}-{dropout}")
        curves[name] = layouts.run_to(engine, END)[0]
    return curves


def resume_each(names, folder):
    curves = {}
    for name in names:
        for dropout, saved_under in [(0.0, LAYOUTS), (0.1, [name])]:
            engine = start(name, dropout)
            for other in saved_under:
                engine.load(folder / f"{other}-{dropout}")
                curves[other, name, dropout] = layouts.run_to(engine, END)[0]
    return curves


def on_every_layout(function, folder):
    results = {}
    for world_size, backend in sorted({layout[:2] for layout in LAYOUTS.values()}):
        names = [name for name, layout in LAYOUTS.items() if layout[:2] == (world_size, backend)]
        results |= run_ranks(function, world_size, names, folder, backend=backend, timeout=800)[0]
    return results


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    uninterrupted = layouts.run_to(start("single"), END)[0][STOP:]
    return uninterrupted, on_every_layout(save_each, folder), on_every_layout(resume_each, folder)


@pytest.mark.parametrize("resumed_under", LAYOUTS)
@pytest.mark.parametrize("saved_under", LAYOUTS)
def test_resuming_gives_the_uninterrupted_curve(curves, saved_under, resumed_under):
    uninterrupted, _, resumed = curves
    assert resumed[saved_under, resumed_under, 0.0] == pytest.approx(uninterrupted, rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resuming_on_the_same_plan_is_exact_with_dropout(curves, layout):
    without_dropout, uninterrupted, resumed = curves
    assert resumed[layout, layout, 0.1] == uninterrupted[layout]
    assert uninterrupted[layout] != pytest.approx(without_dropout, rel=1e-4)
