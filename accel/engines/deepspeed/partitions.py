"""Finds each parameter's piece in the flat fp32 partition that ZeRO keeps on this rank."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint.region import Region, even_share
from accel.parallel.pieces import flat_part


class Partitions(ABC):
    def __init__(self, zero: Any, rank: int, world_size: int) -> None:
        """`zero` is DeepSpeed's ZeRO optimizer."""
        self._zero, self._rank, self._world_size = zero, rank, world_size

    @property
    @abstractmethod
    def flat(self) -> Tensor:
        """The masters; its `grad` is set while DeepSpeed steps."""

    @abstractmethod
    def locate(self, parameter: Any) -> tuple[Region, int]:
        """A trainable parameter's region on this rank, and where that starts in `flat`."""

    @abstractmethod
    def frozen(self, parameter: Any) -> tuple[Region, Tensor, bool]:
        """A frozen parameter's region, its values, and whether this rank is the one to save them."""

    @abstractmethod
    def publish(self) -> None: ...


class OptimizerPartitions(Partitions):
    """Stages 1 and 2: the parameters lie end to end, and the line is cut evenly."""

    @property
    def flat(self) -> Tensor:
        return self._zero.single_partition_of_fp32_groups[0]

    def locate(self, parameter: Any) -> tuple[Region, int]:
        mapping = parameter._hp_mapping
        if mapping is None:
            return Region(0, 0), 0
        inside = mapping.lp_fragment_address
        return Region(inside.start, inside.start + inside.numel), mapping.hp_fragment_address.start

    def frozen(self, parameter: Any) -> tuple[Region, Tensor, bool]:
        return Region(0, parameter.numel()), parameter, self._rank == 0

    def publish(self) -> None:
        self._zero.update_lp_params()


class ParameterPartitions(Partitions):
    """Stage 3: each parameter is cut evenly."""

    @property
    def flat(self) -> Tensor:
        return self._zero.fp32_partitioned_groups_flat[0]

    def _region(self, parameter: Any) -> Region:
        return Region(*even_share(parameter.ds_numel, self._world_size, self._rank))

    def locate(self, parameter: Any) -> tuple[Region, int]:
        _, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
        return self._region(parameter), offset

    def frozen(self, parameter: Any) -> tuple[Region, Tensor, bool]:
        region = self._region(parameter)
        values = parameter.ds_tensor.detach()[: region.stop - region.start]
        return region, flat_part(values, len(parameter.ds_shape)), True

    @torch.no_grad()
    def publish(self) -> None:
        self._zero._partition_all_parameters()
        self._zero._reassign_or_swap_out_partitioned_parameters(0)
        if kept_whole := self._zero.persistent_parameters:
            kept_whole[0].all_gather(kept_whole)
