"""Losses and metrics, combined exactly over micro-batches and ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from accel.errors import ModelError, SettingsError
from accel.parallel import world
from accel.plan.layout import MeshShape

# A micro-batch's share of the global batch, and its numbers.
Weighted = tuple[float, dict[str, float]]

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def loss_of(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ModelError(
            f"The loss must be a tensor of one number, alone or under the key 'loss', not {found}."
        )
    loss = _plain(loss)
    return loss if loss.dtype == torch.float32 and not loss.dim() else loss.float().reshape(())


def numbers_of(result: Any) -> dict[str, float]:
    """The loss, and every other single number that came with it."""
    numbers = {"loss": float(loss_of(result))}
    for name, value in result.items() if isinstance(result, Mapping) else ():
        if isinstance(value, (int, float)):
            numbers[name] = float(value)
        elif isinstance(value, Tensor) and value.dim() == 0:
            numbers[name] = float(_plain(value))
    return numbers


def weighted_means(results: list[Weighted]) -> dict[str, float]:
    """Combine every rank's (share, numbers) pairs."""
    means: dict[str, float] = {}
    for share, numbers in (pair for pairs in world.gather_objects(results) for pair in pairs):
        for name, value in numbers.items() if share else ():
            means[name] = means.get(name, 0.0) + share * value
    return means


def gather_data_ranks(value: Any, shape: MeshShape) -> list[Any]:
    """The value of each data-parallel rank, in order."""
    everyone = world.gather_objects(value)
    return [everyone[rank] for rank in shape.data_leaders]


def gather(samples: Tensor, shape: MeshShape) -> Tensor:
    # A copy, because sending a slice would send all of its storage.
    parts = gather_data_ranks(torch.atleast_1d(samples.detach()).to("cpu", copy=True), shape)
    return torch.cat([part for part in parts if len(part)] or parts[:1]).to(samples.device)


def reduce(value: Any, how: str, shape: MeshShape) -> Any:
    if how not in _REDUCTIONS:
        raise SettingsError(f"reduce takes one of {', '.join(_REDUCTIONS)}, not {how!r}.")
    is_tensor = isinstance(value, Tensor)
    if not is_tensor and world.size() == 1:
        return value
    # Gathered first, because ranks may hold different types: an integer 0 on one and 0.5 on another.
    parts = gather_data_ranks(value.detach().to("cpu", copy=True) if is_tensor else value, shape)
    whole_numbers = how != "mean" and not any(torch.as_tensor(part).is_floating_point() for part in parts)
    dtype = torch.int64 if whole_numbers else torch.float64
    result = _REDUCTIONS[how](
        torch.stack([torch.as_tensor(part, dtype=dtype, device="cpu") for part in parts]), 0
    )
    if not is_tensor:
        return result.tolist()
    if not whole_numbers:
        result = result.to(torch.promote_types(value.dtype, torch.float32))
    return result.to(value.device)


def _plain(tensor: Tensor) -> Tensor:
    # Under tensor parallelism a loss taken from sharded logits is a distributed tensor.
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
