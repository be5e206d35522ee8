"""Attention for short rows, where torch's kernel spends its time on overhead and on hidden keys."""

from array import array
from typing import Any

import torch
from torch import Tensor

from accel.backends.cpu.library import address, checked_backward, is_plain, keep_for_backward, run, takes
from accel.backends.cpu.pointwise import empty_heads, with_adjacent_features
from accel.masks import Mask

# With fewer queries, as in generation, packing the keys costs more than it saves.
_FEWEST_QUERIES = 8
# Keys times width. Beyond it a head leaves the cache, and torch's blocking over keys wins.
LARGEST_HEAD = 1024 * 64


def short_attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    if not takes(q, k, v) or mask.has_bias or torch.is_autocast_enabled("cpu") or not scale > 0:
        return NotImplemented
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if k.shape != v.shape or (k.shape[0], k.shape[3]) != (batch, width):
        return NotImplemented
    if queries < _FEWEST_QUERIES or keys * width > LARGEST_HEAD:
        return NotImplemented
    keep = None
    if mask.needs_tensor:
        keep = mask.keep(queries, keys, q.device)
        if not is_plain(keep) or keep.dtype is not torch.bool:
            return NotImplemented
        keep = with_adjacent_features(keep.expand(*keep.shape[:3], keys)).expand(batch, heads, queries, keys)
    return _Attention.apply(q, k, v, keep, mask.is_causal, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, causal: bool, scale: float
    ) -> Tensor:
        out = empty_heads(q)
        _solve(keep, causal, scale, (q, k, v, out))
        ctx.options = (keep, causal, scale)
        return keep_for_backward(ctx, out, q, k, v)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, d_out: Tensor, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [empty_heads(tensor) for tensor in inputs]
        keep, causal, scale = ctx.options
        _solve(keep, causal, scale, (*inputs, d_out, *gradients))
        return *gradients, None, None, None


def _solve(keep: Tensor | None, causal: bool, scale: float, tensors: tuple[Tensor, ...]) -> None:
    """Fill the kernel's `Attention`, whose tensors are keep, q, k, v, out, dq, dk and dv."""
    held = [with_adjacent_features(tensor) for tensor in tensors]
    (batch, heads, queries, width), (_, kv_heads, keys, _) = held[0].shape, held[1].shape
    fields = [batch, heads, kv_heads, queries, keys, width, causal]
    for tensor in (keep, *held, *[None] * (7 - len(held))):
        fields += (0, 0, 0, 0) if tensor is None else (address(tensor), *tensor.stride()[:3])
    problem = array("q", fields)
    run("attention", problem.buffer_info()[0], scale)
