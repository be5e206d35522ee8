"""Host forms of Ascend's own operators, and of torch's where the card's kernel differs from the host's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.simulators import formulas
from accel.simulators.card import CARD
from accel.simulators.rules import broken, not_simulated

_STATUS_WORDS = 8


def check_inputs(operator: str, rule: str, *inputs: Tensor | None, second_generation: bool = False) -> None:
    if second_generation and CARD.profile.generation < 2:
        raise broken(
            "generation", f"{CARD.profile.device_name} has no {operator}. Use hw.attention and accel.ops."
        )
    dtypes = [tensor.dtype for tensor in inputs if tensor is not None]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        given = ", ".join(map(str, dtypes))
        raise broken(
            rule, f"{operator} takes one floating dtype, not {given}. Autocast does not cast for it."
        )


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    check_inputs("npu_rms_norm", "fused-operator", input, gamma)
    return formulas.rms_norm(input, gamma, gamma.dim(), epsilon)


def npu_rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    return formulas.rms_norm_backward(dy, input, gamma, rstd, gamma.dim())


def npu_swiglu(input: Tensor, dim: int) -> Tensor:
    check_inputs("npu_swiglu", "fused-operator", input, second_generation=True)
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype)


def npu_swiglu_backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    gate, up = input.float().chunk(2, dim)
    by_gate = torch.ops.aten.silu_backward(grad_output * up, gate)
    return torch.cat([by_gate, grad_output * F.silu(gate)], dim).to(input.dtype)


def _turned(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None = None
) -> Tensor:
    check_inputs("npu_rotary_mul", "fused-operator", input)
    if rotary_mode != "half" or rotate is not None:
        raise not_simulated(f"npu_rotary_mul with rotary_mode={rotary_mode!r} or a matrix")
    if not input.dim() == r1.dim() == r2.dim() == 4 or not input.shape[3] == r1.shape[3] == r2.shape[3]:
        raise broken(
            "fused-operator",
            f"npu_rotary_mul takes 4-D tensors of one width, not {list(input.shape)} and {list(r1.shape)}.",
        )
    return (input.float() * r1.to(input.dtype) + _turned(input.float()) * r2.to(input.dtype)).to(input.dtype)


def npu_rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> tuple[Tensor, ...]:
    grad = grad.float()
    by_tables = (grad * input).sum_to_size(r1.shape), (grad * _turned(input)).sum_to_size(r2.shape)
    return tuple(part.to(input.dtype) for part in (grad * r1 - _turned(grad * r2), *by_tables))


def _fused_adam(operator: Any, state_steps: list[Tensor], **arguments: Any) -> None:
    """The card counts steps in any dtype."""
    operator(state_steps=[step.float() for step in state_steps], **arguments)


def _fused_adamw(**arguments: Any) -> None:
    """The card's kernel takes these two and reads neither."""
    arguments.update(grad_scale=None, found_inf=None)
    _fused_adam(torch._fused_adamw_, **arguments)


def _unscale(self: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_(self, found_inf, inv_scale)
    if CARD.overflowed:
        found_inf.fill_(1)


def _float_status(**arguments: Any) -> Tensor:
    return torch.full((_STATUS_WORDS,), float(CARD.overflowed))


def _clear_float_status(**arguments: Any) -> Tensor:
    CARD.overflowed = False
    return _float_status()


TORCH_KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "aten::_fused_adamw_": _fused_adamw,
    "aten::_fused_adam_": partial(_fused_adam, torch._fused_adam_),
}
VENDOR_KERNELS: dict[str, Callable[..., Any]] = {
    **{
        f"npu::{function.__name__}": function
        for function in (
            npu_rms_norm,
            npu_rms_norm_backward,
            npu_swiglu,
            npu_swiglu_backward,
            npu_rotary_mul,
            npu_rotary_mul_backward,
        )
    },
    "npu::npu_alloc_float_status": _float_status,
    "npu::npu_get_float_status": _float_status,
    "npu::npu_clear_float_status": _clear_float_status,
    # The card's blocked layouts hold the same values, and here every tensor keeps the plain one.
    "npu::npu_format_cast": lambda input, **layout: input,
    "npu::_npu_format_cast": lambda input, **layout: input,
    "npu::_npu_dtype_cast": lambda input, dtype: input.to(dtype, copy=True),
}
