"""The one CUDA kernel that a DeepSpeed config usually brings: that of `FusedAdam`."""

import sys
from typing import Any

import torch
from torch import Tensor

from accel.simulators.imports import AfterImport

_BUILDERS = "deepspeed.ops.op_builder.builder"


class _FusedAdam:
    @staticmethod
    @torch.no_grad()
    def multi_tensor_adam(
        chunk_size: int,
        overflow_flag: Any,
        tensor_lists: list[list[Tensor]],
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        step: int,
        decoupled: int,
        bias_correction: int,
        weight_decay: float,
    ) -> None:
        first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
        for tensors in zip(*tensor_lists, strict=True):
            grad, weight, mean, square = (tensor.float() for tensor in tensors)
            grad = grad if decoupled else grad + weight_decay * weight
            mean, square = mean.lerp(grad, 1 - beta1), square.lerp(grad.square(), 1 - beta2)
            direction = mean / first / ((square / second).sqrt() + eps)
            weight = weight - lr * (direction + weight_decay * weight if decoupled else direction)
            for tensor, value in zip(tensors[1:], (weight, mean, square), strict=True):
                tensor.copy_(value)


def provide_kernels() -> None:
    """DeepSpeed compiles a kernel only if it has not loaded one of that name."""
    AfterImport(_BUILDERS, lambda: sys.modules[_BUILDERS].OpBuilder._loaded_ops.update(fused_adam=_FusedAdam))
