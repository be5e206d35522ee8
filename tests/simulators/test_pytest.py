"""A user's own tests on a simulator, through the plug-in."""

import os
import subprocess
import sys

import pytest

ASKS_BY_ITSELF = """
import torch
from transformers import utils

found = "npu" if utils.is_torch_npu_available() else "cuda" if utils.is_torch_cuda_available() else None

def test_on_the_device(accelerator):
    assert (torch.ones(1, device=found) + 1).device == accelerator.device
"""
ON_EACH = """
import torch

def test_trains(accelerator):
    layer = torch.nn.Linear(2, 2).to(accelerator.device)
    layer(torch.ones(2, device=accelerator.device)).sum().backward()
    assert layer.bias.grad.tolist() == [1, 1]
"""
WRITTEN_FOR_CUDA = """
import os, pytest, torch

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    layer = torch.nn.Linear(2, 2).cuda()
    assert "sim-" + layer(torch.ones(2, device="cuda")).device.type == os.environ["ACCEL_BACKEND"]
"""


@pytest.fixture
def run(tmp_path):
    def run(source, backends, *flags):
        (tmp_path / "test_user.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-p", "accel.testing.plugin", "--accel-backends", backends]
        environment = {key: value for key, value in os.environ.items() if key != "ACCEL_BACKEND"}
        done = subprocess.run(
            [*command, *flags], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_libraries_find_the_device_while_tests_are_collected(hw, run):
    said = run(ASKS_BY_ITSELF, hw.name)
    # A child inherits the choice of the stand-in, not the reason for it.
    software = hw.capabilities.simulation.partition(", because")[0]
    assert f"{hw.name} ran under {software}" in said and "No operator ran" not in said


def test_the_vendors_software_shares_a_run_with_cpu(real, run):
    assert "2 passed" in run(ON_EACH, f"cpu,{real.name}")


def test_a_run_that_never_uses_the_device_is_told(hw, run):
    assert f"No operator ran on the device of {hw.name}" in run("def test_idle(accelerator): pass", hw.name)


def test_a_suite_written_for_cuda_is_redirected(hw, run):
    said = run(WRITTEN_FOR_CUDA, hw.name, "--accel-redirect-cuda")
    assert "1 passed" in said and "accel redirected CUDA" in said
