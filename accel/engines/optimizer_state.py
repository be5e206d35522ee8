"""Optimizer state under the model's parameter names, whichever kernel keeps it.

Each parameter has slots. A slot is "elementwise" (sharded as the parameter is), "tensor" (any other shape),
or a single number.
"""

import math
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint import Checkpoint
from accel.checkpoint.reader import state_key
from accel.checkpoint.region import Region
from accel.checkpoint.writer import PartWriter
from accel.engines.pieces import Piece
from accel.engines.updater import Updater
from accel.errors import CheckpointError
from accel.optim.kernels import counts_steps_by_group
from accel.plan.settings import Settings

Slots = dict[str, dict[str, Any]]


def write(updater: Updater, parts: PartWriter) -> dict[str, Slots]:
    """Write this rank's state tensors, and return each parameter's slots."""
    groups = _groups_by_master(updater)
    by_group = counts_steps_by_group(updater.optimizer)
    described = {}
    for piece in updater.pieces:
        state = dict(updater.optimizer.state.get(piece.master, {}))
        if state and piece.primary and piece.master.numel():
            if (by_group or "step" not in state) and "step" in groups[id(piece.master)]:
                state["step"] = groups[id(piece.master)]["step"]
            described[piece.name] = {
                slot: _write_slot(piece, slot, value, parts) for slot, value in state.items()
            }
    return described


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
        parts.add(key, value.shape, Region(0, value.numel()), value)
        return {"kind": "tensor"}
    raise CheckpointError(
        f"The optimizer's {slot!r} for {piece.name} cannot be saved: it is neither a number nor a tensor "
        "that follows the parameter's shards. Use --engine ddp, or an optimizer with elementwise state."
    )


def describe(updater: Updater, settings: Settings, by_rank: list[dict[str, Slots]]) -> dict[str, Any]:
    groups = [
        {
            key: value
            for key, value in group.items()
            if key not in updater.optimizer.defaults and _is_number(value)
        }
        for group in updater.optimizer.param_groups
    ]
    slots = {name: own for described in by_rank for name, own in described.items()}
    return {
        "rule": _rule(updater, settings),
        "slots": slots,
        "groups": groups if callable(settings.optimizer) else [],
    }


def check(checkpoint: Checkpoint, updater: Updater, settings: Settings) -> None:
    saved = checkpoint.contents["optimizer"]
    if saved["rule"] != _rule(updater, settings):
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} holds the state of the optimizer {saved['rule']}, and "
            f"this run uses {_rule(updater, settings)}. Use the same one, or start anew from its weights."
        )
    for piece in updater.pieces:
        for slot, entry in saved["slots"].get(piece.name, {}).items():
            if entry["kind"] == "tensor" and not _is_whole(piece):
                raise CheckpointError(
                    f"The optimizer's {slot!r} in {checkpoint.path} cannot be sharded. "
                    "Resume with --engine ddp."
                )


def restore(checkpoint: Checkpoint, updater: Updater, settings: Settings) -> None:
    saved, optimizer = checkpoint.contents["optimizer"], updater.optimizer
    groups = _groups_by_master(updater)
    optimizer.state.clear()
    by_group = counts_steps_by_group(optimizer)
    for group in optimizer.param_groups if by_group else ():
        group.pop("step", None)
    for group, values in zip(optimizer.param_groups, saved["groups"], strict=False):
        group.update(values)
    for piece in updater.pieces:
        master, group = piece.master, groups.get(id(piece.master), {})
        for slot, entry in saved["slots"].get(piece.name, {}).items() if group else ():
            key, value = state_key(piece.name, slot), entry.get("value")
            # torch's own kernels count steps in a tensor, which the fused ones keep on the device.
            on_device = bool(group.get("fused") or group.get("capturable"))
            if entry["kind"] == "elementwise":
                value = checkpoint.read(key, piece.region).view(master.shape).to(master.device, copy=True)
            elif entry["kind"] == "tensor":
                value = checkpoint.read(key).to(master.device)
            elif slot == "step" and by_group:
                # Under another kernel, a tensor that is seldom used has counted fewer.
                value = group["step"] = max(int(value), group.get("step", 0))
            elif slot == "step" and not callable(settings.optimizer) and not on_device:
                value = int(value)
            elif entry["kind"] == "scalar-tensor" or (slot == "step" and on_device):
                value = torch.tensor(float(value), device=master.device if on_device else "cpu")
            optimizer.state[master][slot] = value


def _rule(updater: Updater, settings: Settings) -> str:
    return (
        f"custom {type(updater.optimizer).__name__}" if callable(settings.optimizer) else settings.optimizer
    )


def _groups_by_master(updater: Updater) -> dict[int, dict[str, Any]]:
    return {id(master): group for group in updater.optimizer.param_groups for master in group["params"]}


def _is_whole(piece: Piece) -> bool:
    return tuple(piece.master.shape) == piece.whole_shape and piece.master.numel() == math.prod(
        piece.whole_shape
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))
