from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest

from accel.launchers.cli import main
from tests.cli.support import TINY


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("ACCEL_BACKEND", "cpu")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "reference.txt"
    path.write_text(topics["types"][:4000], "utf-8")
    return path


@pytest.fixture
def command(capfd):
    """Runs `accel` in this process, and returns its exit code and all that it and its ranks printed."""

    def run(*words):
        capfd.readouterr()
        code = main([str(word) for word in words])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def recipe(text):
    return [
        "train",
        *TINY,
        "--data",
        str(text),
        "--batch",
        "5",
        "--steps",
        "12",
        "--clip",
        "0.5",
        "--lr",
        "0.01",
    ]


@pytest.fixture
def train(command, recipe, monkeypatch):
    """A tiny run, which must succeed. It draws no plot, as that would take longer than the training."""
    monkeypatch.setattr("accel.launchers.training.session.plot_losses", lambda *args: None)

    def run(out, *flags, code=0):
        result = command(*recipe, "--out", out, *flags)
        assert result.code == code, result.err
        return result

    return run
