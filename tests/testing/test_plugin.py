"""The plug-in as a user's project meets it: a pytest process of its own, in a plain folder of tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MATRIX = """
import os
import pytest
import accel

def backend_and_rank():
    return accel.get_accelerator().name, os.environ["RANK"]

def test_selected(accelerator):
    assert accel.get_accelerator() is accelerator

def test_ranks(accelerator, on_ranks):
    assert on_ranks(backend_and_rank, 2) == [(accelerator.name, "0"), (accelerator.name, "1")]

def test_host_tensor(accelerator):
    import torch
    torch.ones(2, device=accelerator.device) + torch.ones(2)

@pytest.mark.accel_requires("fp64")
def test_dtype(accelerator): pass

@pytest.mark.accel_requires("bf16", mask_format="bool-hide")
def test_value(accelerator): pass

@pytest.mark.accel_requires("native_bf61")
def test_typo(): pass

@pytest.mark.parametrize("accelerator", ["cpu"], indirect=True)
def test_own_list(accelerator): pass
"""

UNRELATED = """
import sys
import pytest

@pytest.fixture
def accelerator():
    return "the project's own"

def test_left_alone(accelerator):
    assert accelerator == "the project's own"
    assert "torch" not in sys.modules
"""


@pytest.fixture
def run(tmp_path):
    def run_pytest(source, *options, **variables):
        (tmp_path / "test_user.py").write_text(source)
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ACCEL_")}
        environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "accel.testing.plugin", "-rsfE", *options],
            cwd=tmp_path,
            env=environment | variables | {"COLUMNS": "200"},
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout + done.stderr

    return run_pytest


@pytest.mark.usefixtures("needs_sim_npu")
def test_one_flag_runs_the_matrix_and_tables_the_results(run):
    code, output = run(MATRIX, "--accel-backends", " CPU, sim-npu", ACCEL_TEST_BACKENDS="overridden")
    assert code == 1
    assert re.search(r"backend +passed +failed +skipped +xfailed", output), output
    assert re.search(r"\ncpu +5 +0 +1 +0 ", output), output
    assert re.search(r"\nsim-npu +3 +1 +1 +0 .*simulat", output), output
    assert "FAILED test_user.py::test_host_tensor[sim-npu]" in output
    assert "needs fp64, which sim-npu" in output
    assert "needs mask_format='bool-hide', and cpu has 'additive'" in output
    assert "Did you mean 'native_bf16'?" in output


def test_a_run_that_does_not_use_it_loads_no_torch_and_keeps_its_own_fixture(run):
    code, output = run(UNRELATED)
    assert code == 0 and "1 passed" in output and "accel backends" not in output, output


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ([], {"ACCEL_TEST_BACKENDS": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "cuda backend .* cannot be used"),
        (["--accel-backends=sim-gpu"], {}, "Did you mean 'sim-npu'"),
        (["--accel-backends=,"], {}, "list of accel backends is empty"),
    ],
)
def test_a_named_backend_that_is_missing_fails_the_run(run, options, variables, message):
    code, output = run(UNRELATED, *options, **variables)
    assert code == pytest.ExitCode.USAGE_ERROR and re.search(message, output), output


def test_so_does_one_named_in_the_projects_settings(run):
    code, output = run(MATRIX, "-o", "accel_backends=tpu")
    assert code == pytest.ExitCode.INTERRUPTED and "Unknown backend 'tpu'" in output, output


WITH_A_CARD = """
from types import SimpleNamespace
from accel.backends import selection
from accel.backends.capabilities import Capabilities

selection._loaded["npu"] = SimpleNamespace(name="npu", device_type="npu", capabilities=Capabilities("A card"))

def test_it(accelerator): pass
"""


def test_a_default_list_leaves_the_simulator_out_beside_a_real_device_and_says_so(run):
    code, output = run(WITH_A_CARD, "-o", "accel_backends=sim-npu,auto")
    assert code == 0 and "1 passed" in output and "sim-npu cannot share a process" in output, output
