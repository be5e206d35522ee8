"""Checks of the fused operations, as models call them, against their plain forms on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel import ops
from accel.backends.base import DTYPES, Accelerator
from accel.ops import reference
from accel.testing.conformance.check import (
    TOLERANCE,
    Check,
    expect,
    expect_same_function,
    noise,
    require_dtype,
)

_WIDTH = 64


def _cases() -> list[tuple[str, list[Tensor], list[Any]]]:
    """Each operation's name, the arguments that get gradients, and those that follow."""
    x, other = noise(2, 9, _WIDTH, seed=1), noise(2, 9, _WIDTH, seed=2)
    gain, shift = 1 + noise(_WIDTH, seed=3) / 4, noise(_WIDTH, seed=4)
    matrix, bias = noise(37, _WIDTH, seed=5) / 8, noise(37, seed=6)
    heads, angles = noise(2, 2, 9, _WIDTH, seed=7), noise(1, 1, 9, _WIDTH // 2, seed=8)
    targets = (torch.arange(18) * 2).index_fill(0, torch.tensor([0, 7]), ops.IGNORED)
    return [
        ("layer_norm", [x, gain, shift], [1e-2]),
        ("rms_norm", [x, gain], [1e-2]),
        ("gelu", [x], ["none"]),
        ("gelu", [x], ["tanh"]),
        ("swiglu", [x, other], []),
        ("linear", [x, matrix, bias], []),
        ("rotary", [heads], [angles.cos(), angles.sin()]),
        ("rotary", [heads], [angles[..., :8].cos(), angles[..., :8].sin()]),
        ("linear_cross_entropy", [x.flatten(0, 1), matrix, bias], [targets]),
    ]


def _call(operation: Callable[..., Tensor], rest: list[Any], *inputs: Tensor) -> Tensor:
    placed = [value.to(inputs[0].device) if isinstance(value, Tensor) else value for value in rest]
    return operation(*inputs, *placed)


def operations(precision: str, hw: Accelerator) -> str:
    require_dtype(hw, precision)
    errors = [
        expect_same_function(
            name,
            hw,
            partial(_call, getattr(ops, name), rest),
            partial(_call, getattr(reference, name), rest),
            [tensor.to(DTYPES[precision]) for tensor in inputs],
            TOLERANCE[precision],
        )
        for name, inputs, rest in _cases()
    ]
    return f"error {max(errors):.0e}"


def listed(hw: Accelerator) -> str:
    claimed = hw.capabilities.fused_kernels
    for name in sorted({name for name, _, _ in _cases()} - claimed):
        expect(hw.kernel(name) is None, f"hw.kernel({name!r}) exists, and fused_kernels does not list it")
    missing = sorted(name for name in claimed if hw.kernel(name) is None)
    expect(not missing, f"fused_kernels lists {missing}, for which hw.kernel gives None")
    return ", ".join(sorted(claimed)) or "none"


CHECKS = (
    Check("fused kernels", listed),
    *(Check(f"operations {precision}", partial(operations, precision)) for precision in TOLERANCE),
)
