"""One reduction of all gradients, after the last backward pass."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.parallel import world


def used_on_any_rank(used_here: Sequence[bool]) -> list[bool]:
    return world.sum_over_ranks(torch.tensor(used_here, dtype=torch.int32, device="cpu")).bool().tolist()


def average(grads: Sequence[Tensor], group: Any, bucket_mb: float) -> None:
    """In place, by a division and a sum: not every collective library has a mean."""
    for bucket in _buckets(grads, bucket_mb * 2**20):
        flat = torch.cat([grad.reshape(-1) for grad in bucket]).div_(dist.get_world_size(group))
        dist.all_reduce(flat, group=group)
        for grad, averaged in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(averaged.view(grad.shape))


def average_used(parameters: Sequence[Tensor], bucket_mb: float) -> None:
    """Average the gradients over all ranks. A parameter that no rank used is left without one."""
    grads = []
    for parameter in compress(parameters, used_on_any_rank([one.grad is not None for one in parameters])):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        grads.append(parameter.grad)
    average(grads, dist.group.WORLD, bucket_mb)


def _buckets(grads: Sequence[Tensor], limit: float) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for grad in grads:
        if bucket and (size + grad.nbytes > limit or grad.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(grad)
        size += grad.nbytes
    if bucket:
        yield bucket
