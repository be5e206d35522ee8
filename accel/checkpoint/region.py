"""Where a shard lies in its whole tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Region:
    """Take these columns of a matrix (all, if None), flatten, and keep elements `start` to `stop`."""

    start: int
    stop: int
    columns: tuple[int, int] | None = None

    def cut(self, whole: Tensor) -> Tensor:
        band = whole if self.columns is None else whole[:, self.columns[0] : self.columns[1]]
        return band.reshape(-1)[self.start : self.stop]


def assemble(shape: Iterable[int], dtype: torch.dtype, parts: Iterable[tuple[Region, Tensor]]) -> Tensor:
    """A host tensor that holds each part in its region, and zeros elsewhere."""
    whole = torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    for region, values in parts:
        band = whole if region.columns is None else whole[:, region.columns[0] : region.columns[1]]
        filled = band.contiguous()
        filled.view(-1)[region.start : region.stop] = values.reshape(-1)
        if filled is not band:
            band.copy_(filled)
    return whole


def even_share(size: int, parts: int, index: int) -> tuple[int, int]:
    """The range that `torch.chunk` gives part `index`: equal sizes, with the last ones short or empty."""
    step = -(-size // parts)
    return min(size, index * step), min(size, (index + 1) * step)
