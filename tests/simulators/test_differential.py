"""Each simulation against the thing that it stands for, each in a process of its own."""

import pytest
import torch

from accel.backends.selection import has_device_files
from accel.testing import run_ranks
from tests.simulators.observations import differences, observe


def observed(backend):
    (seen,) = run_ranks(observe, 1, backend=backend, join=False)
    refused = sum(outcome == "refused" for outcome in seen.values())
    assert 10 < refused < len(seen) / 2
    return seen


@pytest.mark.parametrize("profile", ["910b2", "910a"])
def test_the_stand_in_behaves_like_the_real_torch_npu(npu, real, monkeypatch, profile):
    monkeypatch.setenv("ACCEL_SIM_PROFILE", profile)
    expected = observed("sim-npu")
    monkeypatch.setenv("ACCEL_SIM_STAND_IN", "1")
    assert differences(observed("sim-npu"), expected) == {}


def test_sim_cuda_behaves_like_a_real_gpu(accelerator, monkeypatch):
    if accelerator.name != "cuda" or not has_device_files():
        pytest.skip("needs a real GPU")
    profiles = {(7, 0): "v100", (8, 0): "a100", (9, 0): "h100"}
    if torch.cuda.get_device_capability() not in profiles:
        pytest.skip("no profile has this GPU's compute capability")
    monkeypatch.setenv("ACCEL_SIM_PROFILE", profiles[torch.cuda.get_device_capability()])
    assert differences(observed("sim-cuda"), observed("cuda")) == {}
