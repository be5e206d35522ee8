"""Each script in examples/porting_bugs marks the line that fails on the simulator, and the rule."""

import re
import runpy
from pathlib import Path

import pytest

from accel.backends.sim_npu import RuleError, simulate

SCRIPTS = sorted((Path(__file__).parents[2] / "examples" / "porting_bugs").glob("*.py"))
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


def test_the_gallery_is_there():
    assert len(SCRIPTS) >= 10


@each_script
def test_passes_on_cpu(script, monkeypatch):
    monkeypatch.setenv("ACCEL_BACKEND", "cpu")
    assert runpy.run_path(str(script))["hw"].name == "cpu"


@each_script
def test_fails_on_the_simulator_at_the_marked_line(npu, script):
    source = script.read_text()
    marked = re.search(r"# breaks: (.+)", source)
    line = source.count("\n", 0, marked.start()) + 1
    card = {name.lower(): value for name, value in re.findall(r"ACCEL_SIM_(\w+)=(\w+)", source)}
    expected = AssertionError if marked[1] == "own check" else RuleError
    with simulate(**card), pytest.raises(expected) as failure:
        runpy.run_path(str(script))
    if expected is RuleError:
        assert str(failure.value).startswith(f"sim-npu rule '{marked[1]}'")
        assert f"at {script}:{line}: " in str(failure.value)
    else:
        assert failure.traceback[-1].lineno + 1 == line
    del failure  # Its frames hold the script's device memory.
