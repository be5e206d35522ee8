"""Turns a script's own optimizer from the model's parameters to this rank's pieces of them, in place."""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.engines.optimizers.elementwise import needs_whole_tensors
from accel.errors import SettingsError
from accel.parallel.pieces import Piece

NameOf = Callable[[Tensor], str | None]


def scripts_own(given: Any) -> list[Optimizer]:
    """The optimizer objects in the `optimizer` setting. An optimizer's name and a factory have none."""
    if isinstance(given, str) or callable(given):
        return []
    optimizers = list(given) if isinstance(given, tuple) else [given]
    for one in optimizers:
        if not isinstance(one, Optimizer):
            raise SettingsError(
                f"optimizer takes a torch.optim.Optimizer, and a {type(one).__name__} is none."
            )
    return optimizers


def groups_of(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def members(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def check_members(optimizer: Optimizer, name_of: NameOf) -> None:
    for tensor in members(optimizer):
        if tensor.requires_grad and name_of(tensor) is None:
            raise SettingsError(
                f"The optimizer holds a tensor of shape {list(tensor.shape)} that is no parameter of the "
                "model, so no engine would reduce or save it. Make the optimizer from the model that you "
                "pass, and put every trainable tensor inside that model."
            )


def check_disjoint(optimizers: list[Optimizer], name_of: NameOf) -> None:
    holders = Counter(
        name for one in optimizers for name in dict.fromkeys(map(name_of, members(one))) if name
    )
    if shared := [name for name, count in holders.items() if count > 1]:
        raise SettingsError(f"{shared[0]} is in two optimizers. Give each parameter to one of them.")


def check_can_step(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        raise SettingsError(
            f"{name} evaluates the loss again inside its step, and an engine computes gradients once for "
            "each update. Use an optimizer whose step needs no closure."
        ) from None
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise SettingsError(f"{name} takes only sparse gradients, and engines make them dense. Use Adam.")


def check_can_shard(optimizer: Optimizer, shapes: Mapping[int, tuple[int, ...]], device: Any) -> list[str]:
    """Refuse an optimizer that needs whole tensors. Returns notes for the plan."""
    name, verdict = type(optimizer).__name__, needs_whole_tensors(optimizer, shapes, device)
    if verdict:
        raise SettingsError(
            f"{name} needs whole tensors: it gives another update for a part of one, and this layout leaves "
            'each rank a part. Use engine="ddp", or an optimizer that treats each element alone.'
        )
    untried = f"{name} could not be tried on shards. It is right only if it treats each element alone."
    return [untried] if verdict is None else []


def bind(optimizer: Optimizer, name_of: NameOf, pieces: Mapping[str, Piece]) -> None:
    """Put each parameter's master in its place, with its part of any state. Another stage's are dropped."""
    for group in optimizer.param_groups:
        kept = []
        for place, tensor in enumerate(group["params"]):
            name = name_of(tensor)
            if name is None:
                kept.append((place, tensor))
                continue
            state = optimizer.state.pop(tensor, None)
            if piece := pieces.get(name):
                kept.append((place, piece.master))
                if state:
                    optimizer.state[piece.master] = {
                        slot: _cut(slot, value, piece, group) for slot, value in state.items()
                    }
        group["params"][:] = [tensor for _, tensor in kept]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][place] for place, _ in kept]


def step_device(group: Mapping[str, Any], master: Tensor) -> torch.device:
    """torch's optimizers count steps in a tensor, which only some of their kernels keep on the device."""
    return master.device if group.get("fused") or group.get("capturable") else torch.device("cpu")


def _cut(slot: str, value: Any, piece: Piece, group: Mapping[str, Any]) -> Any:
    master = piece.master
    if not isinstance(value, Tensor):
        return value
    if slot == "step":
        return value.to(step_device(group, master))
    value = value.to_dense()
    if value.shape == piece.whole_shape and value.shape != master.shape:
        value = piece.region.cut(value).view(master.shape).clone()
    return value.to(master.device, torch.float32 if value.is_floating_point() else value.dtype).contiguous()


def claim(optimizer: Optimizer, updater: Any) -> None:
    """From now on only `updater` steps the optimizer, and its engine answers `zero_grad` during a step."""
    if "_accel_updater" not in vars(optimizer):
        optimizer.register_step_pre_hook(_refuse_direct_step)
    reference = weakref.ref(optimizer)

    def zero_grad(*args: Any, **kwargs: Any) -> None:
        own: Any = reference()
        if (live := updater_of(own)) and live.accumulating and (answer := live.on_zero_grad()):
            answer()
        else:
            type(own).zero_grad(own, *args, **kwargs)

    vars(optimizer).update(_accel_updater=weakref.ref(updater), zero_grad=zero_grad)


def updater_of(optimizer: Optimizer) -> Any:
    reference = vars(optimizer).get("_accel_updater")
    return reference and reference()


def _refuse_direct_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if (updater := updater_of(optimizer)) and not updater.stepping:
        raise SettingsError(
            "optimizer.step() would use gradients that are not yet reduced, unscaled or clipped. Call "
            "engine.backward(loss) and engine.step(), or engine.train_step, which step this optimizer."
        )
