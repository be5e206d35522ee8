"""Host forms of the other operators that only CUDA has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.simulators.formulas import rms_norm, rms_norm_backward


def _fused_rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(input.dtype, torch.float32)
    return rms_norm(input, weight, len(normalized_shape), torch.finfo(wide).eps if eps is None else eps)


def _fused_rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    **wanted: Any,
) -> tuple[Tensor, Tensor | None]:
    by_input, by_weight = rms_norm_backward(grad_out, input, weight, rstd, len(normalized_shape))
    return by_input, None if weight is None else by_weight.to(weight.dtype)


def _batch_norm(
    input: Tensor, training: bool, exponential_average_factor: float, epsilon: float, **tensors: Tensor | None
) -> tuple[Tensor, ...]:
    parts = [tensors[name] for name in ("weight", "bias", "running_mean", "running_var")]
    results = torch.ops.aten.native_batch_norm(input, *parts, training, exponential_average_factor, epsilon)
    return *results, input.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(input: Tensor, grad_output: Tensor, epsilon: float, **tensors: Tensor | None) -> Any:
    parts = [tensors[name] for name in ("weight", "running_mean", "running_var", "save_mean", "save_var")]
    return torch.ops.aten.native_batch_norm_backward(grad_output, input, *parts, True, epsilon, [True] * 3)


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_fused_rms_norm": _fused_rms_norm,
    "aten::_fused_rms_norm_backward": _fused_rms_norm_backward,
    "aten::cudnn_batch_norm": _batch_norm,
    "aten::cudnn_batch_norm_backward": _batch_norm_backward,
    "aten::_use_cudnn_ctc_loss": lambda **arguments: False,
    "aten::_use_cudnn_ctc_loss.Tensor": lambda **arguments: False,
    "aten::_use_miopen_ctc_loss": lambda **arguments: False,
    "aten::_use_miopen_ctc_loss.Tensor": lambda **arguments: False,
}
