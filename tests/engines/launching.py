"""Runs many cases in one launch of ranks, since starting processes costs more than the cases do."""

import traceback
from functools import cache

import pytest

import accel
from accel.backends.selection import why_unavailable
from accel.testing import run_ranks


def _run_all(function, cases):
    results = {}
    for case in cases:
        try:
            results[case] = function(*case)
        except Exception:
            # The ranks may be out of step from here on.
            raise RuntimeError(f"case {case} failed:\n{traceback.format_exc()}") from None
    return results


@cache
def _launch(function, world_size, cases, backend):
    try:
        return run_ranks(_run_all, world_size, function, cases, backend=backend, timeout=800)
    except Exception as error:
        return error


def other_backend(backend):
    """One to hand a checkpoint to: the host for a device, and a simulated device for the host."""
    return "cpu" if backend != "cpu" or why_unavailable("sim-npu") else "sim-npu"


def require_devices(backend, world_size):
    hw = accel.get_accelerator(backend)
    if not hw.capabilities.shared_device and hw.device_count() < world_size:
        pytest.skip(f"needs {world_size} devices, and {backend} has {hw.device_count()}")


def on_each_rank(function, world_size, cases, case, backend="cpu"):
    """Each rank's result of `function(*case)`. All of `cases` run at the first call."""
    require_devices(backend, world_size)
    results = _launch(function, world_size, tuple(cases), backend)
    if isinstance(results, Exception):
        pytest.fail(str(results), pytrace=False)
    return [by_case[case] for by_case in results]
