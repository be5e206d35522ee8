"""What CUDA's two attention kernels demand of packed rows, after their source in torch."""

from typing import Any

import torch
from torch import Tensor

from accel.simulators.attention import lengths_from
from accel.simulators.card import CARD
from accel.simulators.rules import broken

_AMPERE = 80
_WIDEST_FLASH_HEAD = 256
_HALVES = (torch.float16, torch.bfloat16)
# The kernels read this many bytes at once.
_ALIGNMENT = 16


def check_flash(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Returns the lengths of the queries and of the keys."""
    if CARD.profile.generation < _AMPERE:
        raise broken("generation", "FlashAttention only supports Ampere GPUs or newer. Use hw.attention.")
    _require(q.dtype in _HALVES, f"flash attention takes only fp16 and bf16, not {q.dtype}")
    _require(q.dim() == k.dim() == 3 and k.shape == v.shape, "packed rows are [tokens, heads, width]")
    _require(q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads")
    _require(q.shape[2] <= _WIDEST_FLASH_HEAD, f"a head is at most {_WIDEST_FLASH_HEAD} wide")
    return _check_both(q, k, v, options, ("cum_seq_q", "cum_seq_k"), ("max_q", "max_k"))


def check_efficient(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Returns the lengths of the queries and of the keys."""
    _require(all(part.dim() == 4 and len(part) == 1 for part in (q, k, v)), "cu_seqlens needs a batch of 1")
    _require(k.shape[:3] == v.shape[:3] and q.shape[2] == k.shape[2], "q, k and v need the same heads")
    has_kernel = q.dtype != torch.float64 and (
        q.dtype != torch.bfloat16 or CARD.profile.generation >= _AMPERE
    )
    _require(has_kernel, f"efficient attention has no kernel for {q.dtype} on this card")
    _require(options["max_seqlen_q"] is not None, "cu_seqlens needs max_seqlen_q")
    if "logsumexp" in options:
        _require(options["logsumexp"].numel() > 0, "the backward pass needs compute_log_sumexp=True")
    names = ("cu_seqlens_q", "cu_seqlens_k"), ("max_seqlen_q", "max_seqlen_k")
    return _check_both(q[0], k[0], v[0], options, *names)


def _check_both(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    offsets: tuple[str, str],
    longest: tuple[str, str],
) -> tuple[list[int], list[int]]:
    _require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype. Autocast does not cast here")
    _require(q.shape[2] == k.shape[2], "the keys must be as wide as the queries")
    for part in (q, k, v):
        steps = (part.shape[2], *part.stride()[:2], part.storage_offset())
        aligned = part.stride(2) == 1 and not any(step * part.element_size() % _ALIGNMENT for step in steps)
        _require(aligned, f"each head must be contiguous, and aligned to {_ALIGNMENT} bytes")
    q_lengths, k_lengths = (
        _lengths(options, name, most, len(part))
        for name, most, part in zip(offsets, longest, (q, k), strict=True)
    )
    _require(len(q_lengths) == len(k_lengths), f"{' and '.join(offsets)} must be equally long")
    return q_lengths, k_lengths


def _lengths(options: dict[str, Any], name: str, longest: str, tokens: int) -> list[int]:
    offsets = options[name]
    is_vector = offsets is not None and offsets.dim() == 1 and len(offsets) > 1 and offsets.is_contiguous()
    _require(is_vector and offsets.dtype == torch.int32, f"{name} must be a contiguous int32 vector")
    if offsets.is_meta:
        # A run with shapes only has no values here, and counts the work of equal sequences.
        size, spare = divmod(tokens, len(offsets) - 1)
        return [size + (number < spare) for number in range(len(offsets) - 1)]
    first, *ends = offsets.tolist()
    _require(first == 0, f"{name} must start at 0")
    lengths = lengths_from(ends, tokens, name)
    covers = options[longest] is None or options[longest] >= max(lengths)
    _require(
        covers, f"{longest} is {options[longest]}, and the card would skip the rest of {max(lengths)} tokens"
    )
    return lengths


def _require(holds: bool, explanation: str) -> None:
    if not holds:
        raise broken("attention", f"{explanation}.")
