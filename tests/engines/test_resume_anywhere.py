"""A run saved under any layout goes on under any other."""

from functools import cache

import pytest

from accel.backends.selection import SIMULATORS
from accel.testing import run_ranks
from tests.engines import layouts
from tests.engines.launching import other_backend, require_devices

# World size, backend (None for the one under test) and settings.
LAYOUTS = {
    "single": (1, None, {}),
    "ddp": (2, None, {"engine": "ddp"}),
    "fsdp": (2, None, {"engine": "fsdp"}),
    "zero1": (2, None, {"zero": 1}),
    "zero3": (3, None, {"zero": 3}),
    "pipeline": (2, None, {"pipeline": 2}),
    "tensor": (2, None, {"tensor_parallel": 2}),
    "other-backend": (1, "other", {}),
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


def resume_each(names, folder, sources):
    curves = {}
    for name in names:
        for dropout, saved_under in [(0.0, sources), (0.1, [name])]:
            engine = start(name, dropout)
            for other in saved_under:
                engine.load(folder / f"{other}-{dropout}")
                curves[other, name, dropout] = layouts.run_to(engine, END)[0]
    return curves


def on_every_layout(function, folder, backend, *args):
    results = {}
    for world_size, place in dict.fromkeys(layout[:2] for layout in LAYOUTS.values()):
        names = [name for name, layout in LAYOUTS.items() if layout[:2] == (world_size, place)]
        runs_on = other_backend(backend) if place else backend
        results |= run_ranks(function, world_size, names, folder, *args, backend=runs_on, timeout=800)[0]
    return results


@cache
def all_curves(folder, backend, sources):
    folder.mkdir()
    uninterrupted = layouts.run_to(start("single"), END)[0][STOP:]
    saved = on_every_layout(save_each, folder, backend)
    return uninterrupted, saved, on_every_layout(resume_each, folder, backend, sources)


@pytest.fixture
def sources(backend, pytestconfig):
    """The layouts whose checkpoints are resumed. A simulator is slower, and takes one of each kind."""
    is_whole = backend not in SIMULATORS or pytestconfig.getoption("all_sizes")
    return tuple(LAYOUTS) if is_whole else ("zero3", "tensor", "other-backend")


@pytest.fixture
def curves(backend, sources, tmp_path_factory):
    require_devices(backend, 3)
    return all_curves(tmp_path_factory.getbasetemp() / f"checkpoints-{backend}", backend, sources)


@pytest.mark.parametrize("resumed_under", LAYOUTS)
@pytest.mark.parametrize("saved_under", LAYOUTS)
def test_resuming_gives_the_uninterrupted_curve(curves, sources, saved_under, resumed_under):
    if saved_under not in sources:
        pytest.skip("on a simulator only with --all-sizes")
    uninterrupted, _, resumed = curves
    assert resumed[saved_under, resumed_under, 0.0] == pytest.approx(uninterrupted, rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resuming_on_the_same_plan_is_exact_with_dropout(curves, layout):
    without_dropout, uninterrupted, resumed = curves
    assert resumed[layout, layout, 0.1] == uninterrupted[layout]
    assert uninterrupted[layout] != pytest.approx(without_dropout, rel=1e-4)
