"""Skipping an optimizer's step on the device, so that the host need not read whether to take it."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from accel.backends.capabilities import Capabilities
from accel.backends.sizes import UPDATE_BUCKET
from accel.backends.transfers import upload
from accel.optim.moments import MomentOptimizer

# Takes back what a skipped step changed on the host.
Undo = Callable[[], None]
State = dict[str, Any]


def can_skip_on_device(optimizer: Optimizer, capabilities: Capabilities) -> bool:
    """True for accel's own optimizers, and for torch's Adam and AdamW where they may run fused."""
    if isinstance(optimizer, MomentOptimizer):
        return True
    if type(optimizer) not in (Adam, AdamW):
        return False
    groups = optimizer.param_groups
    return all(group.get("fused") for group in groups) or all(
        _may_fuse(group, capabilities) for group in groups
    )


def step_unless(skip: Tensor, optimizer: Optimizer, capabilities: Capabilities) -> Undo | None:
    """Step, and leave the weights and moments as they were if the 0-d boolean `skip` is true."""
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if isinstance(optimizer, MomentOptimizer):
        optimizer.skip = skip
        try:
            optimizer.step()
        finally:
            optimizer.skip = None
        return partial(_count_back, [optimizer.state[parameter] for parameter in stepped])
    step = partial(_step_with_flag if capabilities.fused_grad_scale else _step_and_restore, skip, optimizer)
    if optimizer.param_groups[0].get("fused"):
        step()
        return None
    states = [optimizer.state[parameter] for parameter in stepped]
    _step_as_fused(step, optimizer, states, skip.device)
    return partial(_count_back, states)


def _may_fuse(group: dict[str, Any], capabilities: Capabilities) -> bool:
    """Whether the script left the choice of kernel to torch, and the fused one has this group's maths."""
    rule = "adamw" if group.get("decoupled_weight_decay") else "adam"
    return (
        "torch-fused" in capabilities.optimizer_kernels
        and f"torch-fused {rule}" not in capabilities.unsupported_optimizers
        and group.get("fused") is None
        and group.get("foreach") is None
        and not any(group.get(option) for option in ("capturable", "differentiable", "amsgrad", "maximize"))
        and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        and all(parameter.is_floating_point() for parameter in group["params"])
    )


def _count_back(states: list[State]) -> None:
    for state in states:
        state["step"] = state["step"] - 1


def _step_with_flag(skip: Tensor, optimizer: Optimizer) -> None:
    """torch's fused kernels read the flag that a gradient scaler sets."""
    vars(optimizer)["found_inf"] = skip.float()
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"]


def _step_and_restore(skip: Tensor, optimizer: Optimizer) -> None:
    """For a fused kernel that ignores that flag, as Ascend's does. Only one bucket is copied at a time."""
    groups, without_hooks = optimizer.param_groups, inspect.unwrap(type(optimizer).step)

    @torch.no_grad()
    def step_buckets() -> None:
        try:
            for group in groups:
                for bucket in _buckets(group["params"]):
                    before = [_values(optimizer, parameter) for parameter in bucket]
                    before = [{name: tensor.clone() for name, tensor in own.items()} for own in before]
                    optimizer.param_groups = [{**group, "params": bucket}]
                    without_hooks(optimizer)
                    for parameter, old in zip(bucket, before, strict=True):
                        parameter.grad = None
                        for name, new in _values(optimizer, parameter).items():
                            # State that this step made started as zeros.
                            torch.where(skip, old[name] if name in old else new.new_zeros(()), new, out=new)
        finally:
            optimizer.param_groups = groups

    # As a closure, so that the optimizer's hooks run once. The step itself then finds no gradient.
    optimizer.step(step_buckets)  # type: ignore[arg-type]


def _values(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {"parameter": parameter, **optimizer.state[parameter]}


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    elements = 0
    for parameter in parameters:
        if parameter.grad is not None:
            if bucket and elements + parameter.numel() > UPDATE_BUCKET:
                yield bucket
                bucket, elements = [], 0
            bucket.append(parameter)
            elements += parameter.numel()
    if bucket:
        yield bucket


def _step_as_fused(
    step: Callable[[], None], optimizer: Optimizer, states: list[State], device: torch.device
) -> None:
    """The fused kernel counts steps on the device. Afterwards the optimizer is in its own form again."""
    counts = [state["step"] if state else torch.zeros((), device="cpu") for state in states]
    on_device = upload(torch.stack(counts).float(), device).unbind() if counts else ()
    for state, count in zip(states, on_device, strict=True):
        if state:
            state["step"] = count
    try:
        for group in optimizer.param_groups:
            group["fused"] = True
        step()
        counts = [count + 1 for count in counts]
    finally:
        for group in optimizer.param_groups:
            group["fused"] = None
        for state, count in zip(states, counts, strict=True):
            if state:
                state["step"] = count
