"""The local part of a distributed tensor, and where it lies in the whole."""

import math
from typing import cast

from torch import Tensor
from torch.distributed.tensor import DTensor

from accel.checkpoint.region import Region, even_share


def local_tensor(tensor: Tensor) -> Tensor:
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor


def local_gradient(parameter: Tensor) -> Tensor | None:
    """The gradient of the local part."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and isinstance(parameter, DTensor):
        # A replicated parameter's gradient may still be a partial sum.
        if grad.placements != parameter.placements:
            grad = grad.redistribute(placements=parameter.placements)
        return local_tensor(grad).contiguous()
    return grad


def local_region(
    shape: tuple[int, ...], split_dim: int | None, tensor: tuple[int, int], shard: tuple[int, int]
) -> Region:
    """Tensor parallelism cuts along `split_dim`, if any, and FSDP then cuts each part by rows.

    `tensor` and `shard` are each a number of ranks and this rank's place among them.
    """
    if not shape:
        return Region(0, 1)
    first, last = even_share(shape[0], *tensor) if split_dim == 0 else (0, shape[0])
    columns = even_share(shape[1], *tensor) if split_dim == 1 else None
    width = columns[1] - columns[0] if columns else math.prod(shape[1:])
    start, stop = even_share(last - first, *shard)
    return Region((first + start) * width, (first + stop) * width, columns)
