"""Per-tensor norms, which clipping and LAMB need whole even when the tensors are sharded."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel.ops.dispatch import kernel_for

# Given this rank's parameters and a row of sums for each, returns the sums over all shards. Collective.
SumOverShards = Callable[[Sequence[Tensor], Tensor], Tensor]


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(0)
    kernel = kernel_for("squared_norms", tensors[0])
    if kernel and (squares := kernel(tensors)) is not NotImplemented:
        return squares
    if tensors[0].device.type == "cpu":
        # On the host a dot product is faster than a norm, and loses less over a long tensor.
        return torch.stack(
            [torch.dot(flat, flat) for flat in (tensor.reshape(-1).float() for tensor in tensors)]
        )
    return torch.stack(torch._foreach_norm(list(tensors), 2)).float().square()
