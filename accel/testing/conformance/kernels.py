"""Checks of the fused operations, as models call them, against their plain forms on the host."""

from functools import partial

from accel import ops
from accel.backends.base import DTYPES, Accelerator
from accel.ops import reference, trials
from accel.testing.conformance.check import (
    TOLERANCE,
    Check,
    expect,
    expect_same_function,
    require_dtype,
)


def operations(precision: str, hw: Accelerator) -> str:
    require_dtype(hw, precision)
    errors = [
        expect_same_function(
            name,
            hw,
            partial(trials.call, getattr(ops, name), rest),
            partial(trials.call, getattr(reference, name), rest),
            [tensor.to(DTYPES[precision]) for tensor in inputs],
            TOLERANCE[precision],
        )
        for name in trials.OPERATIONS
        for inputs, rest in trials.cases(name)
    ]
    return f"error {max(errors):.0e}"


def listed(hw: Accelerator) -> str:
    claimed = hw.capabilities.fused_kernels
    for name in sorted(set(trials.OPERATIONS) - claimed):
        expect(hw.kernel(name) is None, f"hw.kernel({name!r}) exists, and fused_kernels does not list it")
    missing = sorted(name for name in claimed if hw.kernel(name) is None)
    expect(not missing, f"fused_kernels lists {missing}, for which hw.kernel gives None")
    return ", ".join(sorted(claimed)) or "none"


CHECKS = (
    Check("fused kernels", listed),
    *(Check(f"operations {precision}", partial(operations, precision)) for precision in TOLERANCE),
)
