import os

import pytest

from accel.backends.selection import why_unavailable
from accel.backends.sim_npu import simulate


@pytest.fixture(autouse=True)
def no_real_accelerator(request):
    """The simulator would take a real accelerator away from every later test in the process."""
    named = request.config.getoption("accel_backends") or os.environ.get("ACCEL_TEST_BACKENDS", "")
    if "sim-npu" not in named and not (why_unavailable("npu") and why_unavailable("cuda")):
        pytest.skip("beside a real accelerator, run with --accel-backends cpu,sim-npu")


@pytest.fixture
def hw():
    with simulate(profile="910b2") as accelerator:
        yield accelerator


@pytest.fixture
def first_generation():
    with simulate(profile="910a") as accelerator:
        yield accelerator
