import sys

import pytest

from accel.backends import selection


@pytest.fixture
def fresh_selection(monkeypatch):
    """Selection as in a new process. The backends that are already loaded come back afterwards."""
    for cache in ("_loaded", "_failures", "_by_device_type"):
        monkeypatch.setattr(selection, cache, {})
    for variable in ("ACCEL_BACKEND", "DS_ACCELERATOR"):
        monkeypatch.delenv(variable, raising=False)
    # The simulator cannot be taken out of a process, so the real npu backend would find it there.
    monkeypatch.setitem(selection._failures, "npu", "torch_npu is not installed")


@pytest.fixture
def forget_apex():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("apex", "amp_C")]:
        del sys.modules[name]
