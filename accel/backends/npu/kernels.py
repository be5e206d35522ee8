"""The vendor's forms of the operations in `accel.ops`. Each declines inputs outside its documented limits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.backends.kernel_checks import constant_while_tracing

_MAX_DIMENSIONS = 8


def _is_local(*tensors: Tensor) -> bool:
    """Releases of torch_npu differ in which of these operators take a DTensor."""
    return all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)


@constant_while_tracing
def _uses_prebuilt_operators() -> bool:
    return torch.get_device_module("npu").is_jit_compile_false()


def rms_norm(vendor: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if (
        not _is_local(x, weight)
        or x.dtype != weight.dtype
        or not 2 <= x.dim() <= _MAX_DIMENSIONS
        or not x.numel()
    ):
        return NotImplemented
    return vendor.npu_rms_norm(x, weight, epsilon=eps)[0]


def swiglu(vendor: Any, gate: Tensor, up: Tensor) -> Tensor:
    alike = _is_local(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if not alike or not 1 <= gate.dim() <= _MAX_DIMENSIONS or not gate.numel():
        return NotImplemented
    return vendor.npu_swiglu(torch.cat([gate, up], dim=-1), dim=-1)


def rotary(vendor: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rows, heads, _, width = x.shape
    fits = width == 2 * cos.shape[-1] and width < 896 and max(rows, heads) < 1000 and x.numel() > 0
    # The operator that is compiled online has far narrower limits than the prebuilt one.
    if (
        not (fits and _is_local(x))
        or cos.requires_grad
        or sin.requires_grad
        or not (
            _uses_prebuilt_operators() if torch.compiler.is_compiling() else vendor.npu.is_jit_compile_false()
        )
    ):
        return NotImplemented
    cos, sin = (torch.cat([table, table], dim=-1).to(x.dtype) for table in (cos, sin))
    return vendor.npu_rotary_mul(x, cos, sin)


KERNELS: dict[str, Callable[..., Tensor]] = {"rms_norm": rms_norm, "swiglu": swiglu, "rotary": rotary}
