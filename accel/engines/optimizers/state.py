"""Optimizer state under the model's parameter names, whichever kernel keeps it.

Each parameter has slots. A slot is "elementwise" (sharded as the parameter is), "tensor" (any other shape),
a single number, or any other "value".
"""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.ranks import current_ranks
from accel.checkpoint import Checkpoint, values
from accel.checkpoint.reader import state_key
from accel.checkpoint.writer import PartWriter
from accel.engines.optimizers.binding import groups_of, step_device
from accel.engines.optimizers.updater import Updater, options_of
from accel.errors import CheckpointError
from accel.optim.kernels import counts_steps_by_group
from accel.parallel.pieces import Piece
from accel.torch_internals import tree_map_only

Slots = dict[str, dict[str, Any]]

log = logging.getLogger("accel")
# Options that choose a kernel, which may change on resume.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable", "differentiable")


def write(updater: Updater, parts: PartWriter) -> dict[str, Any]:
    """Write this rank's state tensors. Returns what `describe` needs of each rank."""
    described = {}
    for piece, optimizer, group in _held_pieces(updater):
        state = dict(optimizer.state.get(piece.master, {}))
        if state and piece.primary and piece.master.numel():
            if "step" in group and ("step" not in state or counts_steps_by_group(optimizer)):
                state["step"] = group["step"]
            described[piece.name] = {
                slot: _write_slot(piece, slot, value, parts) for slot, value in state.items()
            }
    if current_ranks().rank:
        return {"slots": described}
    schedulers = updater.rates.schedulers
    return {
        "slots": described,
        "groups": values.encode(_changed_options(updater), "::groups", parts.add_whole),
        "schedulers": [type(scheduler).__name__ for scheduler in schedulers],
        "scheduler_states": values.encode(updater.rates.state(), "::schedulers", parts.add_whole),
    }


def _changed_options(updater: Updater) -> list[dict[str, Any]]:
    """All options of a script's own optimizer. Of one that accel built, those that have changed since."""
    changed = []
    for number, group in enumerate(updater.groups):
        first = updater.first_options[number : number + 1] if not updater.is_scripts_own else []
        changed.append(
            {
                key: value
                for key, value in options_of(group).items()
                if not (
                    first and key in first[0] and first[0][key] is value and not isinstance(value, Tensor)
                )
                and key not in _KERNEL_OPTIONS
                and not callable(value)
                and not (key == "step" and isinstance(updater.settings.optimizer, str))
            }
        )
    return changed if any(changed) else []


def _write_slot(piece: Piece, slot: str, value: Any, parts: PartWriter) -> dict[str, Any]:
    key = state_key(piece.name, slot)
    if value is None or isinstance(value, (int, float, str)):
        return {"kind": "number", "value": value}
    if isinstance(value, Tensor) and slot != "step" and value.shape == piece.master.shape:
        parts.add(key, piece.whole_shape, piece.region, value)
        return {"kind": "elementwise"}
    if isinstance(value, Tensor) and (value.dim() == 0 or slot == "step"):
        return {"kind": "scalar-tensor", "value": value.item()}
    if isinstance(value, Tensor) and _is_whole(piece):
        parts.add_whole(key, value)
        return {"kind": "tensor"}
    if _is_whole(piece):
        return {"kind": "value", "value": values.encode(value, key, parts.add_whole)}
    raise CheckpointError(
        f"The optimizer's {slot!r} for {piece.name} cannot be saved: it is neither a number nor a tensor "
        "that follows the parameter's shards. Use --engine ddp, or an optimizer with elementwise state."
    )


def describe(updater: Updater, by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
    slots = {name: own for written in by_rank for name, own in written["slots"].items()}
    return {**by_rank[0], "rule": _rule(updater), "slots": slots}


def check(checkpoint: Checkpoint, updater: Updater, names: Mapping[str, str]) -> None:
    """`names` maps the model's names to the checkpoint's."""
    saved, path = checkpoint.contents["optimizer"], checkpoint.path
    if saved["rule"] != _rule(updater):
        raise CheckpointError(
            f"The checkpoint {path} holds the state of the optimizer {saved['rule']}, and "
            f"this run uses {_rule(updater)}. Use the same one, or start anew from its weights."
        )
    theirs, ours = len(saved["groups"]), len(updater.groups)
    if any(saved["groups"]) and theirs != ours:
        raise CheckpointError(
            f"The optimizer in {path} has {theirs} parameter groups, and this one has {ours}. "
            "Make the same groups, including any that the script added later, before loading."
        )
    schedulers = [type(scheduler).__name__ for scheduler in updater.rates.schedulers]
    if saved.get("schedulers") and saved["schedulers"] != schedulers:
        raise CheckpointError(
            f"The checkpoint {path} was saved with the scheduler {' and '.join(saved['schedulers'])}, and "
            f"this run has {' and '.join(schedulers) or 'none'}. Pass the same to accel.prepare."
        )
    for piece in updater.pieces:
        for slot, entry in saved["slots"].get(names[piece.name], {}).items():
            if entry["kind"] in ("tensor", "value") and not _is_whole(piece):
                raise CheckpointError(
                    f"The optimizer's {slot!r} in {path} cannot be sharded. Resume with --engine ddp."
                )


def restore(checkpoint: Checkpoint, updater: Updater, names: Mapping[str, str]) -> None:
    saved = checkpoint.contents["optimizer"]
    for group in groups_of([one for one in updater.optimizers if counts_steps_by_group(one)]):
        group.pop("step", None)
    for group, first in zip(updater.groups, updater.first_options, strict=False):
        # A scheduler that the checkpoint does not know keeps the learning rates that it has set.
        if not updater.is_scripts_own and (saved.get("schedulers") or not updater.rates.schedulers):
            group.update(first)
    for group, options in zip(updater.groups, checkpoint.decode(saved["groups"]), strict=False):
        for key, value in options.items():
            is_tensor = isinstance(group.get(key), Tensor) and isinstance(value, Tensor)
            group[key] = value.to(group[key].device) if is_tensor else value
    if saved.get("schedulers"):
        updater.rates.restore(checkpoint.decode(saved["scheduler_states"]))
    elif updater.rates.schedulers and current_ranks().rank == 0:
        log.warning(
            "%s has no scheduler's state, so the scheduler starts from its beginning.", checkpoint.path
        )
    for piece, optimizer, group in _held_pieces(updater):
        master, name = piece.master, names[piece.name]
        optimizer.state.pop(master, None)
        for slot, entry in saved["slots"].get(name, {}).items():
            key, value = state_key(name, slot), entry.get("value")
            on_device = bool(group.get("fused") or group.get("capturable"))
            if entry["kind"] == "elementwise":
                value = checkpoint.read(key, piece.region).view(master.shape).to(master.device, copy=True)
            elif entry["kind"] == "tensor":
                value = checkpoint.read(key).to(master.device)
            elif entry["kind"] == "value":
                value = tree_map_only(
                    Tensor, partial(Tensor.to, device=master.device), checkpoint.decode(value)
                )
            elif slot == "step" and counts_steps_by_group(optimizer):
                # Under another kernel, a tensor that is seldom used has counted fewer.
                value = group["step"] = max(int(value), group.get("step", 0))
            elif slot == "step" and isinstance(updater.settings.optimizer, str) and not on_device:
                value = int(value)
            elif entry["kind"] == "scalar-tensor" or (slot == "step" and on_device):
                device = step_device(group, master) if slot == "step" else master.device
                value = torch.tensor(float(value), device=device)
            optimizer.state[master][slot] = value


def _rule(updater: Updater) -> str:
    rule = updater.settings.optimizer
    kinds = " and ".join(type(optimizer).__name__ for optimizer in updater.optimizers)
    return rule if isinstance(rule, str) else f"custom {kinds}"


def _held_pieces(updater: Updater) -> list[tuple[Piece, Optimizer, dict[str, Any]]]:
    """Each trainable piece that an optimizer holds, with that optimizer and its group."""
    holders = {
        id(master): (optimizer, group)
        for optimizer in updater.optimizers
        for group in optimizer.param_groups
        for master in group["params"]
    }
    return [(piece, *holders[id(piece.master)]) for piece in updater.pieces if id(piece.master) in holders]


def _is_whole(piece: Piece) -> bool:
    return tuple(piece.master.shape) == piece.whole_shape and piece.master.numel() == math.prod(
        piece.whole_shape
    )
