"""Tensors in safetensors files, and joins and slices of them, of which any region can be read alone."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from accel.checkpoint.reader import open_tensors
from accel.checkpoint.region import Region
from accel.errors import ModelError

Opener = Callable[[Path], safe_open]


class LazyTensor(ABC):
    """Has a shape, and reads its values on demand.

    `torch.cat`, `stack`, `chunk` and `transpose` take it and return another, so code that rearranges a
    checkpoint's tensors with those runs without reading any. Other operations raise `TypeError` or
    `AttributeError`.
    """

    def __init__(self, shape: Iterable[int]) -> None:
        self.shape = torch.Size(list(shape))

    @abstractmethod
    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        """Fill `out` with the box of its own shape whose first element has the index `corner`."""

    def whole(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._box([0] * self.ndim, self.shape, dtype)

    def part(self, region: Region, dtype: torch.dtype = torch.float32) -> Tensor:
        """The region's flat values. Only the rows that it touches are read."""
        if region.start >= region.stop:
            return torch.zeros(0, dtype=dtype, device="cpu")
        if not self.ndim:
            return self.whole(dtype).reshape(1)
        corner, size = [0] * self.ndim, list(self.shape)
        if region.columns is not None:
            corner[1], size[1] = region.columns[0], region.columns[1] - region.columns[0]
        row = math.prod(size[1:])
        corner[0] = region.start // row
        size[0] = -(-region.stop // row) - corner[0]
        rows, skipped = self._box(corner, size, dtype).reshape(-1), corner[0] * row
        values = rows[region.start - skipped : region.stop - skipped]
        return rows if len(values) == len(rows) else values.clone()

    def _box(self, corner: Sequence[int], size: Sequence[int], dtype: torch.dtype) -> Tensor:
        out = torch.empty(tuple(size), dtype=dtype, device="cpu")
        # Closing a file unmaps it, so its pages stop counting as this process's memory.
        with ExitStack() as files:
            self.copy_to(out, corner, cache(lambda path: files.enter_context(open_tensors(path))))
        return out

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def contiguous(self) -> LazyTensor:
        return self

    def narrow(self, dim: int, start: int, length: int) -> LazyTensor:
        return _Narrowed(self, dim % self.ndim, start, length)

    def chunk(self, chunks: int, dim: int = 0) -> list[LazyTensor]:
        size = self.shape[dim]
        step = -(-size // chunks)
        return [self.narrow(dim, start, min(step, size - start)) for start in range(0, size, step)]

    def transpose(self, dim0: int, dim1: int) -> LazyTensor:
        return _Transposed(self, dim0, dim1)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        own = _FUNCTIONS.get(function)
        return NotImplemented if own is None else own(*args, **kwargs or {})


class StoredTensor(LazyTensor):
    def __init__(self, path: Path, key: str, shape: Iterable[int], dtype: str) -> None:
        super().__init__(shape)
        self.path, self.key, self.dtype_name = path, key, dtype

    def refuse_quantised(self) -> None:
        if self.dtype_name not in ("F64", "F32", "F16", "BF16"):
            raise ModelError(
                f"{self.key} in {self.path} is quantised ({self.dtype_name}). Use the unquantised model."
            )

    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        file = opener(self.path)
        out.copy_(file.get_slice(self.key)[_slices(corner, out)] if corner else file.get_tensor(self.key))


class ComputedTensor(LazyTensor):
    """A tensor that can only be made whole, so that each read makes all of it again."""

    def __init__(self, shape: Iterable[int], compute: Callable[[], Tensor]) -> None:
        super().__init__(shape)
        self._compute = compute

    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        out.copy_(self._compute()[_slices(corner, out)])


class _Narrowed(LazyTensor):
    def __init__(self, source: LazyTensor, dim: int, start: int, length: int) -> None:
        super().__init__(_with(source.shape, dim, length))
        self._source, self._dim, self._start = source, dim, start

    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        self._source.copy_to(out, _with(corner, self._dim, corner[self._dim] + self._start), opener)


class _Transposed(LazyTensor):
    def __init__(self, source: LazyTensor, dim0: int, dim1: int) -> None:
        self._source, self._dims = source, (dim0, dim1)
        super().__init__(self._swapped(source.shape))

    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        self._source.copy_to(out.transpose(*self._dims), self._swapped(corner), opener)

    def _swapped(self, values: Sequence[int]) -> list[int]:
        first, second = self._dims
        return _with(_with(values, first, values[second]), second, values[first])


class _Unsqueezed(LazyTensor):
    def __init__(self, source: LazyTensor, dim: int) -> None:
        super().__init__([*source.shape[:dim], 1, *source.shape[dim:]])
        self._source, self._dim = source, dim

    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        self._source.copy_to(out.squeeze(self._dim), [*corner[: self._dim], *corner[self._dim + 1 :]], opener)


class _Concatenated(LazyTensor):
    def __init__(self, sources: Sequence[LazyTensor], dim: int) -> None:
        if len({tuple(_with(source.shape, dim, 0)) for source in sources}) != 1:
            raise ValueError(f"tensors of shapes {[list(one.shape) for one in sources[:8]]} cannot be joined")
        super().__init__(_with(sources[0].shape, dim, sum(source.shape[dim] for source in sources)))
        self._sources, self._dim = list(sources), dim

    def copy_to(self, out: Tensor, corner: Sequence[int], opener: Opener) -> None:
        dim, offset = self._dim, 0
        for source in self._sources:
            start = max(corner[dim], offset)
            stop = min(corner[dim] + out.shape[dim], offset + source.shape[dim])
            if start < stop:
                overlap = out.narrow(dim, start - corner[dim], stop - start)
                source.copy_to(overlap, _with(corner, dim, start - offset), opener)
            offset += source.shape[dim]


def cat(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    return _Concatenated(tensors, dim % tensors[0].ndim)


def stack(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    dim %= tensors[0].ndim + 1
    return _Concatenated([_Unsqueezed(tensor, dim) for tensor in tensors], dim)


_FUNCTIONS: dict[object, Callable[..., object]] = {
    torch.cat: cat,
    torch.stack: stack,
    torch.chunk: LazyTensor.chunk,
    torch.transpose: LazyTensor.transpose,
}


def stored_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Every tensor of these files by its name, from their headers alone."""
    found = {}
    for path in paths:
        try:
            with open_tensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    found[key] = StoredTensor(path, key, header.get_shape(), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise ModelError(
                f"{path} cannot be read ({error}). It may be cut short, or a Git LFS pointer: "
                "download it again."
            ) from error
    return found


def _with(values: Sequence[int], index: int, value: int) -> list[int]:
    changed = list(values)
    changed[index] = value
    return changed


def _slices(corner: Sequence[int], out: Tensor) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, out.shape, strict=True))
