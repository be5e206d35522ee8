"""Testing on every backend: real ranks, the pytest plug-in and the conformance suite. Loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from accel.testing.processes import RankError, run_ranks

if TYPE_CHECKING:
    from accel.backends.sim_npu import simulate
    from accel.testing.conformance import check_backend

__all__ = ["RankError", "check_backend", "run_ranks", "simulate"]

# These load on first use, because they import torch.
_DEFINED_IN = {"check_backend": "accel.testing.conformance", "simulate": "accel.backends.sim_npu"}


def __getattr__(name: str) -> object:
    if name in _DEFINED_IN:
        return getattr(import_module(_DEFINED_IN[name]), name)
    raise AttributeError(f"module 'accel.testing' has no attribute {name!r}")
