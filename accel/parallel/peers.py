"""The data-parallel ranks that hold the same part of a model, each with its own samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """Every method is collective. A rank that is alone needs no process group."""

    ranks: Sequence[int] = (0,)
    # This rank's place among them.
    index: int = 0
    device_group: ProcessGroup | None = None
    host_group: ProcessGroup | None = None

    def __len__(self) -> int:
        return len(self.ranks)

    def gather_numbers(self, *numbers: float) -> list[list[float]]:
        """Each rank's numbers, in order."""
        if len(self) == 1:
            return [list(numbers)]
        # A gather takes half the round trips of a sum.
        table = torch.empty(len(self), len(numbers), dtype=torch.float64, device="cpu")
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), own, group=self.host_group)
        return table.tolist()

    def gather_objects(self, value: T) -> list[T]:
        values = [value] * len(self)
        if len(self) > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def count(self, flags: Sequence[bool]) -> list[int]:
        """For each flag, on how many of the ranks it is set."""
        return self.sum(torch.tensor(flags, dtype=torch.int32, device="cpu")).tolist() if flags else []

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if len(self) > 1:
            dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """In place, by a division and a sum, because not every collective library has a mean."""
        return self.sum(tensor.div_(len(self)))

    def copy_from_first(self, tensor: Tensor) -> None:
        if len(self) > 1:
            dist.broadcast(tensor, src=self.ranks[0], group=self._group_for(tensor))

    def _group_for(self, tensor: Tensor) -> ProcessGroup | None:
        return self.host_group if tensor.device.type == "cpu" else self.device_group
