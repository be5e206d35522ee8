"""Moves an engine's pieces to and from the one checkpoint format."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.backends.ranks import current_ranks
from accel.checkpoint import Checkpoint, writer
from accel.checkpoint.region import Region, assemble
from accel.engines import optimizer_state, world
from accel.engines.pieces import Piece
from accel.engines.source import Source
from accel.engines.updater import Updater
from accel.errors import CheckpointError
from accel.plan.settings import Settings


def whole_weights(source: Source, pieces: list[Piece], sharded: bool) -> dict[str, Tensor]:
    local = {piece.name: piece for piece in pieces if piece.primary or not sharded}
    weights = {}
    for name, shape in source.shapes.items():
        parts = [(local[name].region, local[name].master.detach().cpu())] if name in local else []
        dtype = torch.float32 if source[name].is_floating_point() else source[name].dtype
        whole = assemble(shape, dtype, parts)
        weights.update(dict.fromkeys(source.aliases[name], world.sum_over_ranks(whole) if sharded else whole))
    return weights | {piece.name: _stored(piece.master).to("cpu", copy=True) for piece in _buffers(source)}


def save(
    path: str | os.PathLike[str],
    source: Source,
    pieces: list[Piece],
    updater: Updater,
    settings: Settings,
    progress: dict[str, Any],
    frozen: bool,
) -> None:
    folder, rank = Path(path).resolve(), current_ranks().rank
    try:
        json.dumps(progress["extra"])
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"`extra` must be plain JSON values: {error}.") from error
    kept = list(source.shapes) if frozen else source.trainable
    draft = world.together(lambda: writer.begin(folder) if rank == 0 else folder)[0]

    def write_parts() -> tuple[dict[str, Any], dict[str, Any]]:
        parts = writer.PartWriter(folder, draft, rank)
        for piece in [*(piece for piece in pieces if frozen or piece.trainable), *_buffers(source)]:
            if piece.primary:
                parts.add(piece.name, piece.whole_shape, piece.region, _stored(piece.master))
        slots = optimizer_state.write(updater, parts)
        return parts.finish(), slots

    try:
        written = world.together(write_parts)
        contents = {
            **progress,
            "updates": updater.updates,
            "loss_scale": updater.scaler.state() if updater.scaler else None,
            "settings": _as_json(settings),
            "weights": {alias: name for name in kept for alias in source.aliases[name]}
            | {name: name for name in source.buffers},
            "omitted": [name for name in source.shapes if name not in set(kept)],
            "optimizer": optimizer_state.describe(updater, settings, [slots for _, slots in written]),
        }
        listings = [listing for listing, _ in written]
        world.together(lambda: writer.commit(folder, draft, listings, contents) if rank == 0 else None)
    finally:
        if rank == 0:
            writer.discard(draft)


@torch.no_grad()
def load(
    path: str | os.PathLike[str], source: Source, pieces: list[Piece], updater: Updater, settings: Settings
) -> Checkpoint:
    def check() -> None:
        checkpoint = Checkpoint(path)
        checkpoint.verify(current_ranks().rank, world.size())
        _check_same_model(checkpoint, source)
        optimizer_state.check(checkpoint, updater, settings)

    world.together(check)
    checkpoint = Checkpoint(path)
    keys = checkpoint.contents["weights"]
    for piece in [*pieces, *_buffers(source)]:
        if piece.name in keys:
            piece.master.copy_(checkpoint.read(keys[piece.name], piece.region).view(piece.master.shape))
    optimizer_state.restore(checkpoint, updater, settings)
    updater.updates = checkpoint.contents["updates"]
    if updater.scaler and checkpoint.contents["loss_scale"]:
        updater.scaler.restore(checkpoint.contents["loss_scale"])
    return checkpoint


def _check_same_model(checkpoint: Checkpoint, source: Source) -> None:
    shapes = {alias: source.shapes[name] for name, aliases in source.aliases.items() for alias in aliases}
    shapes |= {piece.name: piece.whole_shape for piece in _buffers(source)}
    omitted = {alias for name in checkpoint.contents["omitted"] for alias in source.aliases.get(name, ())}
    saved = {name: checkpoint.shape(name) for name in checkpoint.names}
    differences = [f"it has {name}, which the model lacks" for name in saved if name not in shapes]
    for name, shape in shapes.items():
        if name not in saved and name not in omitted:
            differences.append(f"it lacks {name}")
        elif saved.get(name, shape) != shape:
            differences.append(f"its {name} is {list(saved[name])}, and the model's is {list(shape)}")
    if differences:
        more = f", and {len(differences) - 3} more differences" if len(differences) > 3 else ""
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} is of another model: {'; '.join(differences[:3])}{more}. "
            "Build the model that it was saved from."
        )


def _buffers(source: Source) -> Iterator[Piece]:
    for name in source.buffers:
        buffer = source.model.get_buffer(name)
        shape = tuple(buffer.shape)
        yield Piece(name, shape, Region(0, math.prod(shape)), buffer, False, current_ranks().rank == 0)


def _stored(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor.detach()


def _as_json(settings: Settings) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return json.loads(json.dumps(values, default=lambda value: "custom" if callable(value) else str(value)))
