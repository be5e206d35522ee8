"""`accel train` gives one curve on every engine and world size, also when it moves between them."""

import json
from functools import cache
from pydoc_data.topics import topics

import pytest

from accel.launchers.cli import main
from accel.testing import run_ranks
from tests.engines.launching import on_each_rank, other_backend, require_devices

RECIPE = (
    "--layers 2 --hidden 16 --heads 2 --seq-len 16 --tokenizer chars --batch 7 --micro-batch 3 --steps 20 "
    "--lr 1e-2 --warmup 3 --schedule cosine --weight-decay 0.1 --clip 0.2 --precision fp32 --split 96 4 0"
)
ENGINES = [
    "--engine ddp",
    "--engine fsdp",
    "--engine fsdp --offload all",
    *(f"--engine deepspeed --zero {stage}" for stage in range(4)),
    "--zero 2 --offload optimizer",
    "--zero 3 --offload all",
]
# World size and flags. None is one process on another backend.
RING = [
    (1, "--engine single"),
    (2, "--engine ddp"),
    (2, "--engine fsdp"),
    (2, "--zero 1"),
    (3, "--zero 3"),
    (2, "--pipeline 2"),
    (2, "--tensor-parallel 2"),
    (1, None),
    (1, "--engine single"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text.txt").write_text(topics["assignment"], encoding="utf-8")
    return folder


def train(folder, out, flags):
    arguments = ["train", "--data", str(folder / "text.txt"), "--out", str(folder / out)]
    return main([*arguments, *RECIPE.split(), *flags.split()])


def metrics(folder, out):
    return [json.loads(line) for line in (folder / out / "metrics.jsonl").read_text().splitlines()]


@cache
def expected(folder):
    assert train(folder, "expected", "--engine single --backend cpu") == 0
    lines = metrics(folder, "expected")
    assert len(lines) == 20 and sum(line["grad_norm"] > 0.2 for line in lines) > 10
    return lines


def check(folder, out):
    lines = metrics(folder, out)
    for name in ("step", "loss", "lr"):
        assert [line[name] for line in lines] == pytest.approx(
            [line[name] for line in expected(folder)], rel=1e-4
        )
    assert lines[-1]["val_loss"] == pytest.approx(expected(folder)[-1]["val_loss"], rel=1e-4)


@pytest.mark.parametrize("flags", ENGINES)
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_engine_gives_one_curve(backend, folder, world_size, flags):
    cases = {
        flags: (folder, f"{backend}-{world_size}-{number}", flags) for number, flags in enumerate(ENGINES)
    }
    assert on_each_rank(train, world_size, cases.values(), cases[flags], backend) == [0] * world_size
    check(folder, cases[flags][1])


def test_a_run_is_handed_round_a_ring_of_layouts(backend, folder):
    require_devices(backend, 3)
    out = f"ring-{backend}"
    for leg, (world_size, flags) in enumerate(RING, 1):
        runs_on = backend if flags else other_backend(backend)
        stop = f"--stop-at {2 * leg}" if leg < len(RING) else ""
        codes = run_ranks(train, world_size, folder, out, f"{flags or ''} --resume {stop}", backend=runs_on)
        assert codes == [0] * world_size
    check(folder, out)
