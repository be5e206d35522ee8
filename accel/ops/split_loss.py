"""A vocabulary head whose weight is split by token over the ranks of a mesh, and its cross-entropy."""

import sys
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel.backends.sizes import SPLIT_CHUNK
from accel.ops.reference import IGNORED

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor, without importing torch's package for those, which is slow."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def replicated(tensor: Tensor, mesh: "DeviceMesh") -> "DTensor":
    """The input of a split layer. It is cast first, so that its gradient travels in the narrower dtype."""
    from torch.distributed.tensor import DTensor, Replicate

    if isinstance(tensor, DTensor):
        return tensor
    if torch.is_autocast_enabled(tensor.device.type) and tensor.dtype == torch.float32:
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)


def split_cross_entropy(hidden: Tensor, weight: "DTensor", bias: Any, targets: Tensor) -> Tensor:
    """The mean loss of `hidden` [N, H]. The ranks exchange two numbers for each position, and no logits."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = weight.device_mesh
    states = replicated(hidden, mesh).to_local(grad_placements=[Partial()])
    first_token = -(-len(weight) // mesh.size()) * mesh.get_local_rank()
    own = (weight.to_local(), None if bias is None else bias.to_local())
    size = max(1, SPLIT_CHUNK // max(1, len(own[0])))
    chunks = list(zip(states.split(size), (targets - first_token).split(size), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled():
        terms = [checkpoint(_local_terms, *chunk, *own, use_reentrant=False) for chunk in chunks]
    else:
        terms = [_local_terms(*chunk, *own) for chunk in chunks]
    everyone = DTensor.from_local(torch.cat(terms, dim=1)[None], mesh, [Shard(0)]).full_tensor()
    losses, counted = everyone[:, 0].logsumexp(0) - everyone[:, 1].sum(0), targets != IGNORED
    return losses.masked_fill(~counted, 0).sum() / counted.sum().clamp(min=1)


def _local_terms(states: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Over this rank's tokens: each position's log-sum-exp, and its target's logit or else 0."""
    logits = F.linear(states, weight, bias).float()
    if not len(weight):
        return torch.stack([logits.sum(1) - 1e30, logits.sum(1)])
    nearest = targets.clamp(0, len(weight) - 1)
    picked = logits.gather(1, nearest[:, None]).squeeze(1)
    return torch.stack([logits.logsumexp(1), picked.masked_fill(nearest != targets, 0)])
