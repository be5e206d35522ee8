"""Testing on every backend: real ranks, the pytest plug-in and the conformance suite. Loads no torch."""

from accel.testing.processes import RankError, run_ranks

__all__ = ["RankError", "run_ranks"]
