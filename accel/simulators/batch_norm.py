"""The operators behind `SyncBatchNorm`, which torch has only for devices. Statistics are fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.simulators.formulas import at_least_float32


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(at_least_float32(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mean`, `invstd` and `counts` have a row for each rank."""
    total = at_least_float32(counts).sum()
    shares = at_least_float32(counts).view(-1, 1) / total
    overall = (mean * shares).sum(0)
    variance = ((invstd.pow(-2) - eps + (mean - overall).square()) * shares).sum(0)
    for running, now in ((running_mean, overall), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(now.to(running.dtype), momentum)
    return overall, (variance + eps).rsqrt()


def batch_norm_elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    gain = invstd if weight is None else invstd * weight
    out = (input - _by_channel(mean, input)) * _by_channel(gain, input)
    return (out if bias is None else out + _by_channel(bias, input)).to(input.dtype)


def batch_norm_backward_reduce(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, **wanted: bool
) -> tuple[Tensor, ...]:
    grad, dims = at_least_float32(grad_out), _other_dims(input)
    total, centred = grad.sum(dims), (grad * (input - _by_channel(mean, input))).sum(dims)
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    slope = _by_channel(invstd.square() * sum_dy_xmu / total, input)
    centred = grad_out - _by_channel(sum_dy / total, input) - (input - _by_channel(mean, input)) * slope
    return (centred * _by_channel(invstd if weight is None else invstd * weight, input)).to(input.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    f"aten::{function.__name__}": function
    for function in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    )
}
