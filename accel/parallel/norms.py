"""Norm layers under half weights, and batch norm over the rows of all data-parallel ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.overrides import TorchFunctionMode

from accel.parallel import world
from accel.parallel.calls import Forward, wrap_call
from accel.parallel.lockstep import Lockstep

# Not per thread, because a device's backward pass recomputes in a thread of its own.
_rows_count = True


def cast_norm_inputs(modules: Iterable[nn.Module]) -> None:
    """Let norm layers, which autocast leaves alone on some backends, run with half weights."""
    for module in modules:
        if isinstance(module, (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)) and module.weight is not None:
            module.register_forward_pre_hook(_match_weight)
        elif isinstance(module, _NormBase) and module.affine:
            wrap_call(module, _with_fp32_weights)


def _with_fp32_weights(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    """Batch norm's weights must match its running statistics, which stay fp32."""
    # An instance's own attribute hides the parameter of that name, and engines still find the parameter.
    wide = {name: weight.float() for name, weight in module.named_parameters(recurse=False)}
    vars(module).update(wide)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in wide:
            del vars(module)[name]


def _match_weight(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].to(module.weight.dtype), *args[1:]) if args else args


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


def uses_batch_statistics(norm: _BatchNorm) -> bool:
    return norm.training or norm.running_mean is None


def synchronise(model: nn.Module, lockstep: Lockstep) -> None:
    for name, norm in batch_norms(model).items():
        world.side_group()
        if type(norm).forward is nn.SyncBatchNorm.forward and "forward" not in vars(norm):
            # torch's own runs on few backends, and would count the rows that only keep a rank in step.
            vars(norm)["forward"] = partial(_BatchNorm.forward, norm)
        arrive = lockstep.add(f"the batch norm {name}", partial(uses_batch_statistics, norm))
        vars(norm)["_accel_statistics"] = _SharedStatistics(arrive)
        wrap_call(norm, _synchronised)


@contextmanager
def counting_rows(counted: bool) -> Iterator[None]:
    """Without `counted`, this rank's rows only keep it in step, and stay out of the statistics."""
    global _rows_count
    before, _rows_count = _rows_count, counted
    try:
        yield
    finally:
        _rows_count = before


@torch.compiler.disable
def _synchronised(norm: _BatchNorm, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    mode = vars(norm)["_accel_statistics"]
    if mode is None or not uses_batch_statistics(norm):
        return forward(*args, **kwargs)
    with mode:
        return forward(*args, **kwargs)


class _SharedStatistics(TorchFunctionMode):
    """Takes over `F.batch_norm`, so that a subclass's own `forward` still runs."""

    def __init__(self, arrive: Callable[[], None]) -> None:
        super().__init__()
        self._arrive = arrive

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model belongs to no engine, and may be called on one rank alone.
        return type(None), ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        self._arrive()
        return _batch_norm(*args, **{name: value for name, value in kwargs.items() if name != "training"})


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    x, axes = input.float(), [0, *range(2, input.dim())]
    own_count = x.numel() // x.shape[1] if _rows_count else 0
    if own_count:
        own_variance, own_mean = torch.var_mean(x, axes, correction=0)
    else:
        # Still a function of x, so that this rank takes part in the backward pass's sum.
        own_variance = own_mean = x[:0].sum(axes)
    row = torch.stack([torch.full_like(own_mean, own_count), own_mean, own_variance])
    rows = F.pad(row[None], (0, 0, 0, 0, dist.get_rank(), world.size() - 1 - dist.get_rank()))
    counts, means, variances = _SumOverRanks.apply(rows).unbind(1)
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
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=world.side_group())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)
