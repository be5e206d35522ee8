"""Attention under padding and document masks, without a tensor of queries × keys."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel.backends.grouped_attention import Attend
from accel.backends.packing import Lengths, as_array, by_sequence, is_identity, number_sequences
from accel.backends.transfers import upload
from accel.masks import Mask

AttendPacked = Callable[[Tensor, Tensor, Tensor, Lengths, Lengths, bool], Tensor]

# Up to this many scores in a row, a dense mask costs less than the blocks that would avoid it.
DENSE_SCORES = 1024 * 1024
_FEWEST_QUERIES = 128


@dataclass(frozen=True)
class _Call:
    """One call of packed attention. The indices are places in the flattened rows; None stands for all."""

    queries: Tensor | None
    keys: Tensor | None
    lengths: Lengths
    key_lengths: Lengths
    causal: bool


# Every layer of a model asks for the same calls.
_planned: WeakKeyDictionary[Mask, dict[tuple[int, int, torch.device], list[_Call]]] = WeakKeyDictionary()


def attend_as_sequences(attend: AttendPacked, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor | None:
    """Self-attention under a mask whose values the host has. None if it does not divide into sequences."""
    rows, length = q.shape[0], q.shape[2]
    plans, key = _planned.setdefault(mask, {}), (rows, length, q.device)
    if key not in plans:
        with torch.inference_mode(False):
            plans[key] = _plan(mask, *key)
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (q, k, v))
    out = None
    for call in plans[key]:
        taken = _take(q, call.queries), _take(k, call.keys), _take(v, call.keys)
        part = attend(*taken, call.lengths, call.key_lengths, call.causal)
        if call.queries is None:
            out = part
        else:
            out = part.new_zeros(rows * length, *part.shape[1:]) if out is None else out
            out.index_put_((call.queries,), part)
    return None if out is None else out.unflatten(0, (rows, length)).transpose(1, 2)


def _take(tokens: Tensor, index: Tensor | None) -> Tensor:
    return tokens if index is None else tokens.index_select(0, index)


def _plan(mask: Mask, rows: int, length: int, device: torch.device) -> list[_Call]:
    paddings, documents = mask._host_values()
    kept = numpy.ones((rows, length), dtype=bool)
    for padding in paddings:
        kept &= as_array(padding != 0)
    real = kept.ravel()
    sequence = number_sequences((rows, length), [as_array(ids) for ids in documents])

    def counts(chosen: NDArray) -> NDArray:
        return numpy.bincount(sequence[chosen], minlength=sequence.max() + 1)

    def side(chosen: NDArray) -> tuple[Tensor | None, Lengths]:
        index = by_sequence(chosen, sequence)
        places = None if is_identity(index, real.size) else upload(index, device)
        return places, Lengths(counts(chosen).tolist(), device)

    def call(asking: NDArray, causal: bool) -> _Call:
        seen = real & (counts(asking) > 0)[sequence]
        queries = side(asking)
        keys = queries if (seen == asking).all() else side(seen)
        return _Call(queries[0], keys[0], queries[1], keys[1], causal)

    if not real.any():
        return []
    keys_in_sequence = counts(real)
    if not mask.is_causal:
        return [call(keys_in_sequence[sequence] > 0, False)]
    # A padded query sees no key if it comes first, and all its sequence's keys if it comes last.
    order = numpy.argsort(sequence, kind="stable")
    keys_seen = numpy.empty_like(sequence)
    keys_seen[order] = real[order].cumsum() - (keys_in_sequence.cumsum() - keys_in_sequence)[sequence[order]]
    trailing = ~real & (keys_seen > 0)
    if (keys_seen != keys_in_sequence[sequence])[trailing].any():
        return []
    return [call(real, True), call(trailing, False)] if trailing.any() else [call(real, True)]


def attend_in_blocks(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """A block of queries at a time, for a mask whose values only the device has.

    A block's part of the mask is about as large as the queries, and the backward pass builds it again.
    """
    q_len, k_len = q.shape[2], k.shape[2]
    size = max(_FEWEST_QUERIES, q.shape[1] * q.shape[3])
    if size >= q_len:
        return attend(q, k, v, mask)

    def block(queries: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        first = k_len - q_len + start
        keys = first + queries.shape[2] if mask.is_causal else k_len
        own = mask._for_queries(slice(first, first + queries.shape[2]), keys)
        return attend(queries, k[:, :, :keys], v[:, :, :keys], own)

    blocks = zip(q.split(size, 2), range(0, q_len, size), strict=True)
    return torch.cat([checkpoint(block, part, k, v, start, use_reentrant=False) for part, start in blocks], 2)
