"""Attention through torch's own kernels, and the parts of it that vendor kernels share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.packing import Lengths
from accel.errors import MaskError, ModelError
from accel.masks import Mask


def as_mask(mask: Mask | None) -> Mask:
    if mask is None:
        return Mask()
    if not isinstance(mask, Mask):
        raise MaskError(
            f"A mask is an accel.Mask, not a {type(mask).__name__}: a bare tensor does not say what "
            "True means. Use accel.Mask.from_tensor(t, 'bool-keep'), 'bool-hide' or 'additive'."
        )
    return mask


def check_attention_inputs(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> Mask:
    """Return the mask to apply, once it is known to fit the queries and keys."""
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or k.shape[:3] != v.shape[:3]
        or q.shape[1] % k.shape[1]
    ):
        raise ModelError(
            "attention takes [batch, heads, length, width] tensors with one batch size, keys as wide as the "
            "queries, a value for every key, and key heads that divide the query heads; "
            f"not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    mask = as_mask(mask)
    if mask.needs_tensor:
        mask.check_fits(q.shape[0], q.shape[1], q.shape[2], k.shape[2])
    elif q.shape[2] == 1:
        # One query aligned to the last key sees them all.
        return Mask()
    return mask


def check_packed_inputs(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> None:
    if (
        not q.dim() == k.dim() == v.dim() == 3
        or (q.shape[0], q.shape[2]) != (k.shape[0], k.shape[2])
        or k.shape[:2] != v.shape[:2]
        or q.shape[1] % k.shape[1]
    ):
        raise ModelError(
            "packed_attention takes [tokens, heads, width] tensors with the same tokens, keys as wide as the "
            "queries, a value for every key, and key heads that divide the query heads; "
            f"not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if lengths.total != len(q):
        raise MaskError(
            f"The lengths add up to {lengths.total} tokens, and there are {len(q)}. "
            "Give each sequence's own length, not a running total."
        )


def keep_and_blind(mask: Mask, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """What each query sees, and which queries see nothing.

    Kernels give NaN or an average for a blind query, so it is shown every key; zero its output afterwards.
    """
    keep = mask.keep(q.shape[2], k.shape[2], q.device)
    blind = ~keep.any(-1, keepdim=True)
    return keep | blind, blind


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
    q_len, k_len = q.shape[2], k.shape[2]
    grouped = q.shape[1] != k.shape[1]
    # torch's causal flag aligns top-left, which is ours only for a square.
    if not mask.needs_tensor and (not mask.is_causal or q_len == k_len):
        return F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=mask.is_causal, scale=scale, enable_gqa=grouped
        )
    keep, blind = keep_and_blind(mask, q, k)
    dense = (
        torch.where(keep, mask.bias(q_len, k_len, q.device, q.dtype), -torch.inf) if mask.has_bias else keep
    )
    out = F.scaled_dot_product_attention(q, k, v, dense, dropout_p=dropout, scale=scale, enable_gqa=grouped)
    return out.masked_fill(blind, 0)
