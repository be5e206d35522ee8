"""Testing on every backend: real ranks, the pytest plug-in and the conformance suite. Loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from accel.testing.processes import RankError, run_ranks

if TYPE_CHECKING:
    from accel.testing.conformance import check_backend

__all__ = ["RankError", "check_backend", "run_ranks"]


def __getattr__(name: str) -> object:
    if name == "check_backend":  # On first use, because it imports torch.
        return import_module("accel.testing.conformance").check_backend
    raise AttributeError(f"module 'accel.testing' has no attribute {name!r}")
