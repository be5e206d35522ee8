import pytest
import torch

from accel.backends.cpu import library
from tests.conftest import unavailable


@pytest.fixture
def cpu_kernels():
    """Needs the compiled kernels, and lets the test change the thread count."""
    if absent := library.why_absent():
        unavailable(f"needs the CPU kernels: {absent}")
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
