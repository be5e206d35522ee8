"""`accel train` on Tiny Shakespeare, over the vendor's own software, against the same command on the CPU."""

import json
from functools import cache

import pytest

from accel.launchers.cli import main
from tests.engines.launching import on_each_rank

RECIPE = (
    "--tokenizer chars --layers 2 --hidden 32 --heads 2 --seq-len 32 --batch 8 --lr 3e-3 --warmup 3 "
    "--weight-decay 0.1 --clip 0.5 --split 998 2 0"
)
STEPS, HALF_STEPS = 12, 150
LAYOUTS = {
    1: ["--engine single"],
    2: [
        "--engine ddp",
        "--engine fsdp --offload all",
        *(f"--zero {stage}" for stage in (1, 2, 3)),
        "--zero 2 --offload optimizer",
        "--tensor-parallel 2",
        "--pipeline 2",
    ],
}
WITHOUT_BF16 = {"sim-cuda": "v100", "sim-npu": "910a"}


def train(text, out, steps, flags):
    assert (
        main(["train", "--data", str(text), "--out", str(out), *f"{RECIPE} --steps {steps} {flags}".split()])
        == 0
    )


def curve_in(out):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [line["loss"] for line in lines] + [lines[-1]["val_loss"]]


@cache
def on_cpu(text, folder, steps):
    train(text, folder / f"cpu-{steps}", steps, "--backend cpu --precision fp32")
    return curve_in(folder / f"cpu-{steps}")


@pytest.fixture(scope="module")
def files(shared_data, tmp_path_factory):
    return shared_data / "tinyshakespeare.txt", tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize(
    ("ranks", "flags"), [(ranks, flags) for ranks in LAYOUTS for flags in LAYOUTS[ranks]]
)
def test_every_layout_gives_the_cpus_curve(real, files, ranks, flags):
    text, folder = files
    cases = {
        each: (text, folder / f"{ranks}-{number}", STEPS, f"{each} --precision fp32")
        for number, each in enumerate(LAYOUTS[ranks])
    }
    on_each_rank(train, ranks, cases.values(), cases[flags], real.name)
    assert curve_in(cases[flags][1]) == pytest.approx(on_cpu(text, folder, STEPS), abs=1e-4)


def test_fp16_on_the_oldest_card_ends_near_fp32(real, files, monkeypatch):
    text, folder = files
    monkeypatch.setenv("ACCEL_SIM_PROFILE", WITHOUT_BF16[real.name])
    case = (text, folder / "fp16", HALF_STEPS, "--precision fp16")
    on_each_rank(train, 1, [case], case, real.name)
    curve, expected = curve_in(folder / "fp16"), on_cpu(text, folder, HALF_STEPS)
    assert curve != expected and expected[-1] < 0.8 * expected[0]
    assert curve[-1] == pytest.approx(expected[-1], rel=0.02)
