"""A family needs its own file and one line in the registry, and nothing else knows the families."""

import ast
from pathlib import Path

import pytest
import torch

from accel.launchers.cli import main
from accel.launchers.sources import open_model
from accel.models import from_pretrained
from accel.models.families import FAMILIES
from accel.testing import run_ranks
from tests.cli.support import losses

transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]
LINE = ("stablelm", "tests.models.stablelm")
SIZES = ["--model", "stablelm", "--layers", "2", "--hidden", "32", "--heads", "4", "--kv-heads", "2"]


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, *LINE)


def split_in_two(words):
    FAMILIES.update([LINE])
    pytest.MonkeyPatch().setattr("accel.launchers.training.session.plot_losses", lambda *args: None)
    return [main([*words, flag, "2", "--out", flag[2:]]) for flag in ("--tensor-parallel", "--pipeline")]


def test_a_fifth_family_trains_splits_exports_and_comes_back(registered, train, command, recipe):
    assert "model: stablelm for lm" in train("run", *SIZES).out
    assert losses("run")[-1] < losses("run")[0] - 1
    assert run_ranks(split_in_two, 2, [*recipe, *SIZES], join=False) == [[0, 0]] * 2
    for layout in ("tensor-parallel", "pipeline"):
        assert losses(layout) == pytest.approx(losses("run"), rel=1e-4)

    assert command("export", "--from", "run", "--out", "folder").code == 0
    model, ids = open_model("run").builder(), torch.arange(32).view(2, 16)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained("folder", output_loading_info=True)
    assert type(theirs).__name__ == "StableLmForCausalLM" and not any(report.values())
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(from_pretrained("folder").state_dict(), model.state_dict(), rtol=0, atol=0)
    texts = [
        command("generate", "--from", one, "--prompt", "a", "--seed", 1).out for one in ("run", "folder")
    ]
    assert texts[0] == texts[1] and len(texts[0]) > 2


def test_its_preset_is_planned_with_the_parameters_that_transformers_counts(registered, command):
    with torch.device("meta"):
        count = transformers.StableLmForCausalLM(transformers.StableLmConfig()).num_parameters()
    said = command("plan", "--preset", "StableLM_3B", "--for", "8xA100").out
    assert "model: stablelm for lm" in said and f"{count:,}" in said


def test_no_other_file_branches_on_a_family():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for folder in ("accel", "models", "launchers")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Compare)
        and any(isinstance(one, ast.Constant) and one.value in FAMILIES for one in ast.walk(node))
    ]
    assert found == []
