"""Which of a backend's kernels, or which portable form, computes a call of attention."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from accel.backends import masked_attention
from accel.backends.attention import sdpa_attention
from accel.backends.attention_trials import ATTENTION_TRIALS
from accel.backends.grouped_attention import grouped_attention
from accel.backends.kernel_checks import POLICY, TRIALS, Function, may_use
from accel.backends.packing import Lengths
from accel.masks import Mask

if TYPE_CHECKING:
    from accel.backends.base import Accelerator

TRIALS.update(ATTENTION_TRIALS)


def attention(
    hw: "Accelerator", q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float
) -> Tensor:
    q_len, k_len = q.shape[2], k.shape[2]
    if (
        not mask._is_by_token(k_len)
        or q_len > k_len
        or not q.numel()
        or (dropout and POLICY.portable_dropout)
    ):
        return _dense(hw, q, k, v, mask, scale, dropout)
    is_long = q_len * k_len > masked_attention.DENSE_SCORES
    # The host's own kernel reads a short row's mask faster than the tokens can be gathered.
    if mask._is_on_host and q_len == k_len and (is_long or not hw.capabilities.host_memory):
        packed = partial(packed_attention, hw, scale=scale, dropout=dropout)
        out = outside_graphs(masked_attention.attend_as_sequences)(packed, q, k, v, mask)
        if out is not None:
            return out
    # Padding alone is one row of keys, which only Ascend's format must repeat for every query.
    is_square = mask.is_causal or bool(mask._documents) or hw.capabilities.mask_format == "bool-hide"
    if is_long and is_square and not torch.compiler.is_compiling():
        dense = partial(_dense, hw, scale=scale, dropout=dropout)
        return masked_attention.attend_in_blocks(dense, q, k, v, mask)
    return _dense(hw, q, k, v, mask, scale, dropout)


def packed_attention(
    hw: "Accelerator",
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    key_lengths: Lengths,
    causal: bool,
    scale: float,
    dropout: float,
) -> Tensor:
    # Autocast knows neither torch's inner attention operators nor the vendors' own.
    q, k, v = (part.to(_compute_dtype(part)) for part in (q, k, v))
    if not (dropout and POLICY.portable_dropout) and may_use(hw, "packed_attention", q.device, q.dtype):
        kernel = hw._attend_packed if hw.capabilities.traceable_kernels else outside_graphs(hw._attend_packed)
        out = kernel(q, k, v, lengths, key_lengths, causal, scale, dropout)
        if out is not NotImplemented:
            return out
    dense = partial(_dense, hw, scale=scale, dropout=dropout)
    return outside_graphs(grouped_attention)(dense, q, k, v, lengths, key_lengths, causal)


def outside_graphs(function: Function) -> Function:
    """For work that follows a batch's lengths, whose compiled graph no later batch could use."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _dense(
    hw: "Accelerator", q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float
) -> Tensor:
    attend = hw._attend if may_use(hw, "attention", q.device, _compute_dtype(q)) else sdpa_attention
    return attend(q, k, v, mask, scale, dropout)


def _compute_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    if kind != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
