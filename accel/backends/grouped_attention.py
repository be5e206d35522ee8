"""Attention over packed sequences for a backend that has no variable-length kernel.

Sequences of similar length are padded into one batch, which goes through the backend's ordinary attention.
A causal batch needs no mask, since its padding comes last. Any other hides only keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel.backends.packing import Lengths, is_identity
from accel.backends.transfers import upload
from accel.masks import Mask

Attend = Callable[[Tensor, Tensor, Tensor, Mask], Tensor]

# A sequence joins a group if its scores fill this share of the largest member's.
_LEAST_FILL = 0.6


@dataclass(frozen=True)
class _Side:
    """The queries or the keys of all groups, as padded batches laid end to end."""

    # Each group's number of sequences, and its padded length.
    shapes: list[tuple[int, int]]
    # Which token fills each padded place, and which place holds each token. None if they coincide.
    tokens: Tensor | None
    places: Tensor | None
    # For each group, which places are real. None if all are.
    real: list[Tensor | None]

    def batches(self, packed: Tensor) -> list[Tensor]:
        padded = packed if self.tokens is None else packed.index_select(0, self.tokens)
        parts = padded.split([count * length for count, length in self.shapes])
        return [
            part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)
        ]


# Every layer of a forward pass asks for the same groups.
_planned: WeakKeyDictionary[Lengths, tuple[list[int], _Side, _Side]] = WeakKeyDictionary()


def grouped_attention(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, key_lengths: Lengths, causal: bool
) -> Tensor:
    if lengths not in _planned or _planned[lengths][0] is not key_lengths.each:
        groups = _group(numpy.array(lengths.each) * numpy.array(key_lengths.each))
        queries = _lay_out(lengths, groups, q.device)
        keys = queries if key_lengths is lengths else _lay_out(key_lengths, groups, q.device)
        _planned[lengths] = key_lengths.each, queries, keys
    _, queries, keys = _planned[lengths]
    outputs = []
    for *batch, real in zip(queries.batches(q), keys.batches(k), keys.batches(v), keys.real, strict=True):
        mask = Mask(causal) if causal or real is None else Mask.padding(real)
        outputs.append(attend(batch[0], batch[1], batch[2], mask).transpose(1, 2).flatten(0, 1))
    padded = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return padded if queries.places is None else padded.index_select(0, queries.places)


def _group(scores: NDArray) -> list[list[int]]:
    groups: list[list[int]] = []
    for sequence in numpy.argsort(-scores, kind="stable").tolist():
        if not groups or scores[sequence] < _LEAST_FILL * scores[groups[-1][0]]:
            groups.append([])
        groups[-1].append(sequence)
    return groups


def _lay_out(lengths: Lengths, groups: list[list[int]], device: torch.device) -> _Side:
    each, ends = numpy.array(lengths.each), numpy.array(lengths.ends)
    filled, real = [], []
    for group in groups:
        columns = numpy.arange(each[group].max())
        real.append(columns < each[group, None])
        # Padding repeats a sequence's first token, so that it is finite.
        filled.append((ends - each)[group, None] + columns * real[-1])
    shapes = [(len(part), part.shape[1]) for part in real]
    tokens = numpy.concatenate([part.ravel() for part in filled])
    if is_identity(tokens, lengths.total):
        return _Side(shapes, None, None, [None] * len(groups))
    places = numpy.flatnonzero(numpy.concatenate([part.ravel() for part in real]))
    places = places[numpy.argsort(tokens[places])]
    masks = [None if part.all() else upload(part, device) for part in real]
    return _Side(shapes, upload(tokens, device), upload(places, device), masks)
