"""Liger's Triton kernels as torch operators, which `torch.compile` keeps whole.

Its cross-entropy is not used: it reads the number of targets on the host, which waits for the device.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

# Liger gives each row one block, and refuses a longer one.
_WIDEST_ROW = 65536
# Its number for Llama's casts, which are also those of our reference.
_LLAMA_CASTS = 0


def _takes(*tensors: Tensor) -> bool:
    first = tensors[0]
    return (
        all(
            type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype == first.dtype for tensor in tensors
        )
        and first.dtype != torch.float64
        and first.dim() > 0
        and first.numel() > 0
        and first.shape[-1] <= _WIDEST_ROW
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not _takes(x, weight) or weight.shape != x.shape[-1:]:
        return NotImplemented
    return _rms_norm(x, weight, eps)[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _swiglu(gate, up) if _takes(gate, up) and gate.shape == up.shape else NotImplemented


KERNELS: dict[str, Callable[..., Tensor]] = {"rms_norm": rms_norm, "swiglu": swiglu}


def _fresh(*likes: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(like.shape) for like in likes)


@torch.library.custom_op("accel::liger_rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    forward = import_module("liger_kernel.ops.rms_norm").rms_norm_forward
    out, _, inverse_rms, *_ = forward(x.contiguous(), weight.contiguous(), eps, 0.0, _LLAMA_CASTS, None)
    return out, inverse_rms


@torch.library.custom_op("accel::liger_rms_norm_backward", mutates_args=())
def _rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    backward = import_module("liger_kernel.ops.rms_norm").rms_norm_backward
    block, warps = import_module("liger_kernel.ops.utils").calculate_settings(len(weight))
    tensors = grad.contiguous(), x.contiguous().view(-1, len(weight)), weight.contiguous(), inverse_rms
    # Not in place: a residual connection may still need `grad`.
    return backward(*tensors, 0.0, _LLAMA_CASTS, block, warps, False, None)


@torch.library.custom_op("accel::liger_swiglu", mutates_args=())
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return import_module("liger_kernel.ops.swiglu").swiglu_forward(gate.contiguous(), up.contiguous())[2]


@torch.library.custom_op("accel::liger_swiglu_backward", mutates_args=())
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    # The kernel writes the gradients over its inputs, which the caller or a second backward pass may need.
    gate, up = (part.clone(memory_format=torch.contiguous_format) for part in (gate, up))
    return import_module("liger_kernel.ops.swiglu").swiglu_backward(gate, up, grad.contiguous())


def _keep_for_rms_norm(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])


def _keep_for_swiglu(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_rms_norm.register_fake(
    lambda x, weight, eps: (*_fresh(x), x.new_empty(x.numel() // x.shape[-1], dtype=torch.float32))
)
_rms_norm_backward.register_fake(lambda grad, x, weight, inverse_rms: _fresh(x, weight))
_swiglu.register_fake(lambda gate, up: _fresh(gate)[0])
_swiglu_backward.register_fake(lambda grad, gate, up: _fresh(gate, up))
_rms_norm.register_autograd(
    lambda ctx, grad, _: (*_rms_norm_backward(grad, *ctx.saved_tensors), None),
    setup_context=_keep_for_rms_norm,
)
_swiglu.register_autograd(
    lambda ctx, grad: _swiglu_backward(grad, *ctx.saved_tensors), setup_context=_keep_for_swiglu
)
