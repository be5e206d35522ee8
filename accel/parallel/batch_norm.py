"""Batch norm over the samples of all data-parallel ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from accel.parallel.calls import Call, extend_class, wrap_call
from accel.parallel.lockstep import Lockstep
from accel.parallel.mesh import Mesh
from accel.torch_internals import BatchNorm

# Not per thread, because a device's backward pass recomputes in a thread of its own.
_samples_count = True


def batch_norms(model: nn.Module) -> dict[str, BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BatchNorm)}


def uses_batch_statistics(norm: BatchNorm) -> bool:
    return norm.training or norm.running_mean is None


class _PlainBatchNorm(nn.Module):
    """For a SyncBatchNorm, whose own forward runs on few backends and would count filler samples."""

    def forward(self, input: Tensor) -> Tensor:
        return BatchNorm.forward(self, input)  # type: ignore[arg-type]


def share_statistics(model: nn.Module, mesh: Mesh, lockstep: Lockstep) -> None:
    for name, norm in batch_norms(model).items():
        if type(norm).forward is nn.SyncBatchNorm.forward:
            extend_class(norm, _PlainBatchNorm)
        arrive = lockstep.add(f"the batch norm {name}", partial(uses_batch_statistics, norm))
        vars(norm)["_accel_statistics"] = _SharedStatistics(arrive, mesh.statistics_group)
        wrap_call(norm, _synchronised)


@contextmanager
def counting_samples(counted: bool) -> Iterator[None]:
    """Without `counted`, this rank's samples only keep it in step, and stay out of the statistics."""
    global _samples_count
    before, _samples_count = _samples_count, counted
    try:
        yield
    finally:
        _samples_count = before


@torch.compiler.disable
def _synchronised(norm: BatchNorm, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    mode = vars(norm)["_accel_statistics"]
    if mode is None or not uses_batch_statistics(norm):
        return call(*args, **kwargs)
    with mode:
        return call(*args, **kwargs)


class _SharedStatistics(TorchFunctionMode):
    """Takes over `F.batch_norm`, so that a subclass's own `forward` still runs."""

    def __init__(self, arrive: Callable[[], None], group: ProcessGroup) -> None:
        super().__init__()
        self._arrive, self._group = arrive, group

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model belongs to no engine, and may be called on one rank alone.
        return type(None), ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        self._arrive()
        options = {name: value for name, value in kwargs.items() if name != "training"}
        return _batch_norm(self._group, *args, **options)


def _batch_norm(
    group: ProcessGroup,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    x, axes = input.float(), [0, *range(2, input.dim())]
    own_count = x.numel() // x.shape[1] if _samples_count else 0
    if own_count:
        own_variance, own_mean = torch.var_mean(x, axes, correction=0)
    else:
        # Still a function of x, so that this rank takes part in the backward pass's sum.
        own_variance = own_mean = x[:0].sum(axes)
    row = torch.stack([torch.full_like(own_mean, own_count), own_mean, own_variance])
    rows = F.pad(row[None], (0, 0, 0, 0, group.rank(), group.size() - 1 - group.rank()))
    counts, means, variances = _SumOverRanks.apply(rows, group).unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    channels = (-1, *[1] * (input.dim() - 2))
    return torch.addcmul(shift.view(channels), x, scale.view(channels)).to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
