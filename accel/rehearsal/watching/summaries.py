"""A few numbers that stand for a tensor, from which the distance between two tensors can be estimated."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from accel.rehearsal.trace import PROJECTIONS, Summary

_WIDTH = 1021
# Larger values are a mask's stand-in for infinity, and would drown all others.
_EXTREME = 1e30


def readable(tensor: Tensor) -> Tensor | None:
    """This rank's values as fp32 on the host, or None for a tensor whose values cannot be read now."""
    local: Any = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (Tensor, nn.Parameter) or torch._C._functorch.is_functorch_wrapped_tensor(local):
        return None
    if local.layout != torch.strided or local.is_meta or local.is_nested or local.is_quantized:
        return None
    # Sharding engines free a parameter's storage and keep its shape.
    if not local.numel() or not local.untyped_storage().nbytes():
        return None
    host = local.detach().to("cpu")
    return (torch.view_as_real(host.resolve_conj()) if host.is_complex() else host).float()


def summarise(values: Tensor, noise: float = 0.0) -> Summary:
    """Project onto fixed random ±1 vectors. Two tensors' projections differ by about their distance."""
    flat = values.reshape(-1)
    norm, extreme = float(torch.linalg.vector_norm(flat)), 0
    if not norm < _EXTREME:
        ordinary = flat.abs() < _EXTREME
        extreme, flat = len(flat) - int(ordinary.sum()), flat.where(ordinary, 0)
        norm = float(torch.linalg.vector_norm(flat.double()))
    rows, rest = divmod(len(flat), _WIDTH)
    row_signs, column_signs = _signs(rows + 1, 1), _signs(_WIDTH, 2)
    columns = row_signs[:, :rows] @ flat[: rows * _WIDTH].view(rows, _WIDTH)
    columns[:, :rest] += row_signs[:, rows:] * flat[rows * _WIDTH :]
    sums = (columns * column_signs).sum(1, dtype=torch.float64)
    return Summary(list(values.shape), norm, [float(f"{each:.8g}") for each in sums.tolist()], extreme, noise)


@lru_cache(maxsize=64)
def _signs(count: int, salt: int) -> Tensor:
    """From integer arithmetic, so that every machine and release of torch has the same."""
    with torch.inference_mode(False):
        mixed = torch.arange(count * PROJECTIONS, device="cpu") + salt * 7919
        for multiplier in (48271, 69621, 40692):
            mixed = (mixed * multiplier + 12345) % (2**31 - 1)
            mixed ^= mixed >> 13
        return (mixed % 2 * 2 - 1).view(count, PROJECTIONS).T.contiguous().float()
