"""Sequences laid end to end without padding. Everything here is worked out on the host."""

from collections.abc import Iterable
from itertools import accumulate

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel.backends.transfers import upload
from accel.errors import MaskError


class Lengths:
    """The lengths of packed sequences. Make one for a forward pass, and share it between the layers.

    Args:
        lengths: Each sequence's number of tokens. Empty sequences are left out.
        device: Where the tokens are.

    Example:
        ```python
        out = hw.packed_attention(q, k, v, Lengths([5, 2, 9], q.device), causal=True)
        ```
    """

    def __init__(self, lengths: Iterable[int], device: torch.device) -> None:
        self.each = [int(length) for length in lengths if length]
        if min(self.each, default=0) < 0:
            raise MaskError(f"A sequence cannot have {min(self.each)} tokens.")
        self.ends = list(accumulate(self.each))
        self.total, self.longest = sum(self.each), max(self.each, default=0)
        # Where each sequence starts, and the total, as CUDA's kernels read them.
        self.offsets = upload(numpy.array([0, *self.ends], dtype=numpy.int32), device)


class Packing:
    """Takes the real tokens out of padded rows, and puts them back.

    Args:
        keep: [batch, length] on the host, nonzero for the tokens to keep.
        device: Where the tensors to pack are.
        documents: [batch, length] on the host. Tokens of a row with the same number form a sequence.
            By default each row is one.

    Attributes:
        lengths: The sequences' lengths, for `hw.packed_attention`.
        index: For each packed token, its place in the flattened rows, as an array.
        slots: For each place in the rows, its packed token or -1, as a [batch, length] array.

    Example:
        ```python
        packing = Packing(host_copy(attention_mask), hidden.device)
        hidden = packing.unpack(blocks(packing.pack(hidden), packing.lengths))
        ```
    """

    def __init__(
        self, keep: Tensor | NDArray, device: torch.device, documents: Tensor | NDArray | None = None
    ) -> None:
        kept = as_array(keep != 0)
        self.shape = kept.shape
        sequence = number_sequences(kept.shape, [] if documents is None else [as_array(documents)])
        self.index = by_sequence(kept, sequence)
        self.lengths = Lengths(numpy.bincount(sequence[self.index]).tolist(), device)
        slots = numpy.full(kept.size, -1)
        slots[self.index] = numpy.arange(len(self.index))
        self.slots = slots.reshape(kept.shape)
        self._index = None if is_identity(self.index, kept.size) else upload(self.index, device)

    def pack(self, rows: Tensor) -> Tensor:
        """[batch, length, ...] as [tokens, ...]. A batch of 1 stands for every row."""
        flat = rows.expand(*self.shape, *rows.shape[2:]).flatten(0, 1)
        return flat if self._index is None else flat.index_select(0, self._index)

    def unpack(self, tokens: Tensor) -> Tensor:
        """[tokens, ...] as [batch, length, ...], with zeros for the padding."""
        if self._index is not None:
            # `index_copy_` would keep the tokens for the backward pass.
            rows = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
            tokens = rows.index_put_((self._index,), tokens)
        return tokens.unflatten(0, self.shape)


def as_array(values: Tensor | NDArray) -> NDArray:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).detach().numpy()


def number_sequences(shape: tuple[int, ...], documents: list[NDArray]) -> NDArray:
    """The sequence of each place in the flattened rows: its row, split by each of `documents`."""
    sequence = numpy.arange(shape[0]).repeat(shape[1])
    for ids in documents:
        distinct, own = numpy.unique(numpy.broadcast_to(ids, shape).ravel(), return_inverse=True)
        sequence = numpy.unique(sequence * len(distinct) + own, return_inverse=True)[1]
    return sequence


def by_sequence(chosen: NDArray, sequence: NDArray) -> NDArray:
    """The flat places where `chosen` is true, sequence by sequence."""
    places = numpy.flatnonzero(chosen)
    return places[numpy.argsort(sequence[places], kind="stable")]


def is_identity(index: NDArray, size: int) -> bool:
    return len(index) == size and bool((index == numpy.arange(size)).all())
