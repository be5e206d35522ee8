"""One conformance check, and how it compares a device's answer with the host's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator

# The largest error allowed, as a share of the largest expected value.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


@dataclass(frozen=True)
class Check:
    name: str
    # Raises Mismatch or NotApplicable, and may return what it measured.
    run: Callable[[Accelerator], str | None]
    quick: bool = False


class Mismatch(Exception):
    """The backend gave a wrong answer."""


class NotApplicable(Exception):
    """The backend says that it lacks what the check is about."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def require_dtype(hw: Accelerator, precision: str) -> None:
    if precision not in hw.capabilities.dtypes:
        raise NotApplicable(f"{hw.capabilities.hardware} has no {precision}")


def expect_close(what: str, actual: Tensor, expected: Any, tolerance: float = TOLERANCE["fp32"]) -> float:
    """Return the largest error, as a share of the largest expected value."""
    got, wanted = actual.detach().cpu().double(), torch.as_tensor(expected).detach().double()
    expect(got.shape == wanted.shape, f"{what} has shape {list(got.shape)}, not {list(wanted.shape)}")
    expect(got.isfinite().all(), f"{what} holds NaN or infinity")
    errors = (got - wanted).abs().flatten()
    worst = int(errors.argmax())
    error = float(errors[worst]) / (float(wanted.abs().max()) or 1.0)
    expect(
        error <= tolerance,
        f"{what} has {float(got.flatten()[worst]):.6g} where {float(wanted.flatten()[worst]):.6g} is right "
        f"(error {error:.1e}, allowed {tolerance:.0e})",
    )
    return error


def expect_same_function(
    what: str,
    hw: Accelerator,
    on_device: Callable[..., Tensor],
    on_host: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    tolerance: float,
) -> float:
    """Compare a result, and its gradient for every input, with the host's in float64."""
    placed = [tensor.detach().clone().to(hw.device).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = on_device(*placed), on_host(*exact)
    expect(actual.device == placed[0].device, f"{what} is on {actual.device}, not {placed[0].device}")
    errors = [expect_close(what, actual, expected, tolerance)]
    upstream = noise(*expected.shape, seed=99).to(actual.dtype)
    actual.backward(upstream.to(hw.device))
    expected.backward(upstream.to(expected.dtype))
    for index, (got, wanted) in enumerate(zip(placed, exact, strict=True)):
        if got.grad is None:
            raise Mismatch(f"{what} gives input {index} no gradient")
        errors.append(
            expect_close(f"{what}: the gradient of input {index}", got.grad, wanted.grad, tolerance)
        )
    return max(errors)


def noise(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
