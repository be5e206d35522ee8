"""The examples and the guides' code run as they are written."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from accel.testing import run_ranks

ROOT = Path(__file__).parents[2]
EXAMPLES = ["plain_loop", "vision", "gan", "transformers_lora", "split_model"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]


def losses_of_each():
    losses = {}
    for name in EXAMPLES:
        sys.argv, printed = [name], io.StringIO()
        with contextlib.redirect_stdout(printed):
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        losses[name] = [float(loss) for loss in re.findall(r": loss ([\d.]+)", printed.getvalue())]
    return losses


def test_each_example_learns_and_prints_the_same_losses_on_two_ranks():
    alone, together = (run_ranks(losses_of_each, ranks)[0] for ranks in (1, 2))
    for name, losses in alone.items():
        assert losses[-1] < 0.8 * losses[0], name
        assert together[name] == pytest.approx(losses, abs=1e-3), name


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


def run_pages(folder):
    os.chdir(folder)
    steps = {}
    for page in filter(code_of, PAGES):
        script = folder / f"{page.stem}.py"
        script.write_text(code_of(page), "utf-8")
        steps[page.stem] = getattr(runpy.run_path(str(script)).get("engine"), "steps", None)
    return steps


def test_the_code_of_each_guide_runs(tmp_path):
    (steps,) = run_ranks(run_pages, 1, tmp_path)
    assert all(steps[page] > 0 for page in ("README", "move-a-script", "scale-up"))
    assert {"port-to-ascend", "test-in-ci", "write-a-backend"} <= steps.keys()
