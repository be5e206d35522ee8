"""Attention for short rows, where torch's kernel spends its time on overhead and on hidden keys."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.backends.cpu.library import address, checked_backward, is_plain, keep_for_backward, run, takes
from accel.backends.cpu.pointwise import empty_heads, with_adjacent_features
from accel.backends.packing import Lengths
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
    return _Attention.apply(q, k, v, partial(_solve_rows, keep, mask.is_causal, scale))


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    key_lengths: Lengths,
    causal: bool,
    scale: float,
    dropout: float,
) -> Tensor:
    if not takes(q, k, v) or k.shape != v.shape or not scale > 0 or not 0 <= dropout < 1:
        return NotImplemented
    if key_lengths.longest * q.shape[2] > LARGEST_HEAD:
        return NotImplemented
    # From torch's generator, which engines seed and activation checkpointing rewinds.
    seed = int(torch.randint(2**62, (), device=q.device)) if dropout else 0
    starts = [array("q", [0, *side.ends]) for side in (lengths, key_lengths)]
    solve = partial(_solve_packed, starts, causal, scale, dropout, seed)
    return (
        _Attention.apply(*(x.transpose(0, 1).unsqueeze(0) for x in (q, k, v)), solve)
        .squeeze(0)
        .transpose(0, 1)
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, solve: Callable[..., None]) -> Tensor:
        out = empty_heads(q)
        solve(*map(with_adjacent_features, (q, k, v)), out)
        ctx.solve = solve
        return keep_for_backward(ctx, out, q, k, v)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, d_out: Tensor, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [empty_heads(tensor) for tensor in inputs]
        ctx.solve(*map(with_adjacent_features, (*inputs, d_out)), *gradients)
        return *gradients, None


def _solve_rows(keep: Tensor | None, causal: bool, scale: float, *tensors: Tensor) -> None:
    problem = _problem(len(tensors[0]), causal, keep, tensors)
    run("attention", problem.buffer_info()[0], scale)


def _solve_packed(
    starts: list[array], causal: bool, scale: float, dropout: float, seed: int, *tensors: Tensor
) -> None:
    problem = _problem(len(starts[0]) - 1, causal, None, tensors)
    addresses = [side.buffer_info()[0] for side in starts]
    run("packed_attention", problem.buffer_info()[0], scale, *addresses, dropout, seed)


def _problem(batch: int, causal: bool, keep: Tensor | None, tensors: tuple[Tensor, ...]) -> array:
    """The kernel's `Attention`. `tensors` are q, k, v and out, and in the backward pass dq, dk and dv."""
    (_, heads, queries, width), (_, kv_heads, keys, _) = tensors[0].shape, tensors[1].shape
    fields = [batch, heads, kv_heads, queries, keys, width, causal]
    for tensor in (keep, *tensors, *[None] * (7 - len(tensors))):
        fields += (0, 0, 0, 0) if tensor is None else (address(tensor), *tensor.stride()[:3])
    return array("q", fields)
