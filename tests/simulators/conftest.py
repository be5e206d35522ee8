"""A process holds one simulator. These tests run on the one that the run names, and by default on sim-npu."""

import pytest

import accel
from accel.backends.selection import SIMULATORS, has_device_files, why_unavailable
from accel.backends.sim_npu import simulate
from tests.conftest import named_backends


@pytest.fixture(scope="session")
def simulator(pytestconfig):
    named = [name for name in named_backends(pytestconfig) if name in SIMULATORS]
    if not named and has_device_files():
        pytest.skip("beside a real accelerator, name a simulator with --accel-backends")
    name = named[0] if named else "sim-npu"
    if problem := why_unavailable(name):
        pytest.skip(f"{name} cannot run: {problem}")
    return name


@pytest.fixture
def hw(simulator, monkeypatch):
    """That simulator's default card."""
    if simulator == "sim-npu":
        # It also takes the stand-in away afterwards, so that no library finds it in a later test.
        with simulate() as accelerator:
            yield accelerator
    else:
        monkeypatch.setenv("ACCEL_BACKEND", simulator)
        yield accel.get_accelerator()


@pytest.fixture
def npu(hw):
    if hw.name != "sim-npu":
        pytest.skip("needs sim-npu")
    return hw


@pytest.fixture
def first_generation(npu):
    with simulate(profile="910a") as accelerator:
        yield accelerator


@pytest.fixture
def vendor(npu):
    """torch_npu: the real one, or the stand-in."""
    return npu._vendor


@pytest.fixture
def stand_in(npu):
    if "stand-in" not in npu.capabilities.simulation:
        pytest.skip("needs the stand-in for torch_npu")
    return npu


@pytest.fixture
def real(hw):
    """A simulator over the vendor's own software."""
    if "stand-in" in hw.capabilities.simulation:
        pytest.skip("needs the vendor's own software: make test-vendors")
    return hw


@pytest.fixture
def cuda(hw):
    if hw.name != "sim-cuda":
        pytest.skip("needs sim-cuda: make test-vendors")
    return hw
