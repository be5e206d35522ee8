"""Finds each parameter's piece in the flat fp32 partition that ZeRO keeps on this rank."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from accel.backends.deepspeed import whole_shape
from accel.checkpoint.region import Region, even_share
from accel.engines.deepspeed.internals import Stage1And2, Stage3
from accel.parallel.pieces import flat_part


class Partitions(ABC):
    _zero: Stage1And2 | Stage3

    @property
    def flat(self) -> Tensor:
        """The masters; its `grad` is set while DeepSpeed steps."""
        return self._zero.masters

    @abstractmethod
    def locate(self, parameter: Tensor) -> tuple[Region, int]:
        """A trainable parameter's region on this rank, and where that starts in `flat`."""

    @abstractmethod
    def frozen(self, parameter: Tensor) -> tuple[Region, Tensor, bool]:
        """A frozen parameter's region, its values, and whether this rank is the one to save them."""

    @torch.no_grad()
    def publish(self) -> None:
        self._zero.copy_masters_to_weights()


class OptimizerPartitions(Partitions):
    """Stages 1 and 2: the parameters lie end to end, and the line is cut evenly."""

    _zero: Stage1And2

    def __init__(self, zero: Any, rank: int) -> None:
        self._zero, self._rank = Stage1And2(zero), rank

    def locate(self, parameter: Tensor) -> tuple[Region, int]:
        start, size, offset = self._zero.fragment(parameter)
        return Region(start, start + size), offset

    def frozen(self, parameter: Tensor) -> tuple[Region, Tensor, bool]:
        return Region(0, parameter.numel()), parameter, self._rank == 0


class ParameterPartitions(Partitions):
    """Stage 3: each parameter is cut evenly."""

    _zero: Stage3

    def __init__(self, zero: Any, rank: int, world_size: int) -> None:
        self._zero, self._rank, self._world_size = Stage3(zero), rank, world_size

    def locate(self, parameter: Tensor) -> tuple[Region, int]:
        return self._region(parameter), self._zero.offset(parameter)

    def frozen(self, parameter: Tensor) -> tuple[Region, Tensor, bool]:
        region = self._region(parameter)
        values = self._zero.share(parameter)[: region.stop - region.start]
        return region, flat_part(values, len(_shape(parameter))), True

    def _region(self, parameter: Tensor) -> Region:
        return Region(*even_share(_shape(parameter).numel(), self._world_size, self._rank))


def _shape(parameter: Tensor) -> torch.Size:
    return torch.Size(whole_shape(parameter) or ())
