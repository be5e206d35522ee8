"""Keeping saved activations in host memory until the backward pass needs them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from accel import torch_internals
from accel.ops.split_loss import is_distributed
from accel.parallel.calls import Call, wrap_call


def offload_activations(model: nn.Module, pinned: bool) -> None:
    wrap_call(model, _offloaded, pinned)


def _offloaded(module: nn.Module, call: Call, pinned: bool, /, *args: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(partial(_to_host, pinned), _from_host):
        return call(*args, **kwargs)


def _to_host(pinned: bool, tensor: Tensor) -> tuple[Tensor, torch.device]:
    # A weight stays on the device regardless, and sharded engines refill that very object.
    if isinstance(tensor, nn.Parameter) or isinstance(torch_internals.viewed(tensor), nn.Parameter):
        return tensor, tensor.device
    if tensor.device.type == "cpu" or is_distributed(tensor) or tensor.is_sparse or 0 in tensor.stride():
        return tensor.detach(), tensor.device
    host = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
    return host.copy_(tensor.detach(), non_blocking=pinned), tensor.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = packed
    return tensor if tensor.device == device else tensor.to(device, non_blocking=True)
