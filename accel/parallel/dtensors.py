"""The local part of a distributed tensor."""

from typing import cast

from torch import Tensor
from torch.distributed.tensor import DTensor

from accel.checkpoint.region import Region, even_share


def local_tensor(tensor: Tensor) -> Tensor:
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor


def local_region(tensor: Tensor) -> Region:
    """Where the local part lies, for a plain tensor or one sharded by rows or columns."""
    if not is_sharded(tensor):
        return Region(0, tensor.numel())
    assert isinstance(tensor, DTensor)
    mesh, by_rows = tensor.device_mesh, tensor.placements[0].is_shard(0)
    start, stop = even_share(tensor.shape[0 if by_rows else 1], mesh.size(), mesh.get_local_rank())
    if not by_rows:
        return Region(0, tensor.shape[0] * (stop - start), (start, stop))
    row = tensor.shape[1:].numel()
    return Region(start * row, stop * row)


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.placements[0].is_shard()


def local_gradient(parameter: Tensor) -> Tensor:
    """The gradient of the local part, contiguous; zeros if there is none."""
    grad = parameter.grad
    if grad is None:
        return local_tensor(parameter).new_zeros(local_tensor(parameter).shape)
    if isinstance(grad, DTensor) and isinstance(parameter, DTensor):
        # A replicated parameter's gradient may still be a partial sum.
        return grad.redistribute(placements=parameter.placements).to_local().contiguous()
    return grad.contiguous()
