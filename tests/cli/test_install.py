"""accel as a user installs it. torch and the other dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.cli.support import ROOT, environment, rows

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed afresh, so that uncommitted work is tested too."""
    clone = tmp_path / "repository"
    for name in ("accel", "models", "launchers"):
        shutil.copytree(
            ROOT / name, clone / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All of it"]):
        run(*git, *words, cwd=clone)
    return clone


def files_under(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_and_train_beside_a_users_models(repository, recipe, tmp_path):
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", "from-git", f"git+{repository.as_uri()}")
    # Without core.symlinks, as on Windows, git writes a link's target into a plain file.
    run("git", "clone", "-c", "core.symlinks=false", repository, "without-links")
    assert Path("without-links/accel/models").is_file()
    run(*PIP, "wheel", *OFFLINE, "./without-links")
    (wheel,) = Path().glob("accel_hal-*.whl")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", "site", wheel)
    shutil.rmtree(repository)
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "accel",
        "accel_hal",
    }
    sources = {
        os.path.relpath(Path(folder, name), ROOT / "accel")
        for folder, _, names in os.walk(ROOT / "accel", followlinks=True)
        for name in names
        if not name.endswith(".pyc") and not name.startswith(".")
    }
    assert files_under("from-git/accel") == files_under("site/accel") == sources

    for name in ("models", "launchers"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise SystemExit('accel imported a package of the user')")
    installed = environment(PYTHONPATH=os.pathsep.join([str(tmp_path), str(tmp_path / "site")]))
    assert run(sys.executable, "-c", "import accel; print(accel.__file__)", env=installed).startswith(
        str(tmp_path / "site")
    )
    run(sys.executable, "site/bin/accel", *recipe, "--out", "run", env=installed)
    assert rows("run")[-1]["val_loss"] < rows("run")[0]["loss"]
