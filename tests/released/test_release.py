"""What release 0.1.0 offered still works, and what it stored still resumes. record.py wrote the files."""

import json
import shutil
from pathlib import Path

import pytest

from accel.launchers.cli import main
from tests.cli.support import losses
from tests.released import record

RELEASE = Path(__file__).with_name("0.1.0")
LOSSES = json.loads((RELEASE / "losses.json").read_text())


def breaks(name, before, now):
    """Why a call that was valid `before` may not be `now`."""
    if now is None:
        return [f"{name} is gone"]
    if name.startswith("accel "):
        return [f"{name} no longer takes {choice}" for choice in before if now and choice not in now]
    positional = [argument for argument in before if not argument.startswith("*")]
    found = [f"{name} no longer begins with {positional}"] * (now[: len(positional)] != positional)
    kept = {argument.removeprefix("*, ") for argument in now}
    old = {argument.removeprefix("*, ") for argument in before}
    found += [f"{name} lost {argument}" for argument in sorted(old - kept)]
    required = [argument for argument in sorted(kept - old) if "=" not in argument and argument[0] != "*"]
    return found + [f"{name} now needs {argument}" for argument in required]


def test_the_names_arguments_and_flags_are_kept():
    released, now = json.loads((RELEASE / "surface.json").read_text()), record.surface()
    # None is True for every model but peft's, whose base is checked on loading and not stored.
    released["Engine.save"][-1] = "frozen=None"
    assert [found for name, before in released.items() for found in breaks(name, before, now.get(name))] == []


@pytest.mark.parametrize("now", [None, ["b=1", "a"], ["a"], ["a", "b=2"], ["a", "b=1", "*, c"]], ids=str)
def test_a_break_is_caught(now):
    assert breaks("f", ["a", "b=1"], now)
    assert not breaks("f", ["a", "b=1"], ["a", "b=1", "*, c=None", "**more"])


@pytest.mark.parametrize("name", record.CHECKPOINTS)
def test_a_checkpoint_resumes(name):
    engine, loader = record.start({**record.CHECKPOINTS[name][1], "engine": "single"})
    assert engine.load(RELEASE / name) == {"name": name}
    assert record.train(engine, loader, record.END) == pytest.approx(LOSSES[name], rel=1e-5)


def test_a_run_folder_resumes(tmp_path):
    run, data = shutil.copytree(RELEASE / "run", tmp_path / "run"), tmp_path / "squares.txt"
    data.write_text(record.TEXT)
    assert main(["train", "--resume", "--out", run, "--data", data, "--backend", "cpu"]) == 0
    assert losses(run) == pytest.approx(LOSSES["run"], rel=1e-5)
