"""A model's weights, buffers and extra state: whole for the script, or in pieces to and from a checkpoint."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from accel.checkpoint import Checkpoint, values
from accel.checkpoint.names import match_names
from accel.checkpoint.region import Region, assemble
from accel.checkpoint.writer import PartWriter
from accel.errors import CheckpointError
from accel.parallel import world
from accel.parallel.pieces import Piece
from accel.parallel.placement import Placement
from accel.parallel.precision import as_fp32
from accel.parallel.state import ModelState

# Of a weight that is left out, this many values are kept, to tell it from another model's.
_SAMPLES = 4


def whole_weights(placement: Placement, pieces: list[Piece], sharded: bool) -> dict[str, Any]:
    state, local = placement.state, {piece.name: piece for piece in pieces if piece.primary or not sharded}
    weights: dict[str, Any] = {}
    for name, shape in state.shapes.items():
        parts = [(local[name].region, local[name].master.detach().cpu())] if name in local else []
        whole = assemble(shape, state.stored_dtype(name), parts)
        weights.update(dict.fromkeys(state.aliases[name], world.sum_over_ranks(whole) if sharded else whole))
    others = {
        piece.name: as_fp32(piece.master.detach()).to("cpu", copy=True) for piece in _buffers(placement)
    }
    others |= {name: module.get_extra_state() for name, module in _with_extra_state(state).items()}
    if placement.mesh.shape.pipeline > 1:
        own = {name: value for name, value in others.items() if placement.answers_for(name)}
        others = {name: value for stage in world.gather_objects(own) for name, value in stage.items()}
    return weights | others


def write(placement: Placement, pieces: list[Piece], frozen: bool, parts: PartWriter) -> dict[str, Any]:
    """Write this rank's pieces. Returns what `describe` needs of each rank."""
    state, samples = placement.state, {}
    for piece in [*pieces, *_buffers(placement)]:
        if piece.primary and (frozen or piece.trainable or piece.name not in state.shapes):
            stored = (
                piece.master.detach() if piece.name in state.kept_halves else as_fp32(piece.master.detach())
            )
            parts.add(piece.name, piece.whole_shape, piece.region, stored)
        elif piece.primary:
            samples[piece.name] = _samples(piece)
    extra_state = {
        name: values.encode(module.get_extra_state(), name, parts.add_whole)
        for name, module in _with_extra_state(state).items()
        if placement.answers_for(name)
    }
    return {"samples": samples, "extra_state": extra_state}


def describe(state: ModelState, frozen: bool, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
    kept = dict.fromkeys(state.shapes if frozen else state.trainable)
    samples: dict[str, dict[str, float]] = {}
    for written in by_rank:
        for name, own in written["samples"].items():
            samples.setdefault(name, {}).update(own)
    return {
        "weights": {alias: name for name in kept for alias in state.aliases[name]}
        | {name: name for name in state.buffers},
        "omitted": [name for name in state.shapes if name not in kept],
        "omitted_samples": samples,
        "extra_state": {name: value for written in by_rank for name, value in written["extra_state"].items()},
    }


def saved_names(checkpoint: Checkpoint, state: ModelState) -> dict[str, str]:
    """Each of the model's names to the checkpoint's, which differ if either was made inside a wrapper."""
    omitted = checkpoint.contents["omitted"]
    saved, own = [*checkpoint.names, *omitted], [*state.buffers]
    # An omitted weight is listed under its first name only.
    for name, aliases in state.aliases.items():
        own += aliases if name in state.trainable or not omitted else aliases[:1]
    names = {ours: theirs for theirs, ours in match_names(saved, own).items()}
    return {alias: alias for aliases in state.aliases.values() for alias in aliases} | names


def check(checkpoint: Checkpoint, placement: Placement, pieces: list[Piece]) -> None:
    state = placement.state
    names = saved_names(checkpoint, state)
    shapes = {alias: state.shapes[name] for name, aliases in state.aliases.items() for alias in aliases}
    shapes |= {piece.name: piece.whole_shape for piece in _buffers(placement)}
    left_out = set(checkpoint.contents["omitted"])
    omitted = {
        alias for name, aliases in state.aliases.items() if names[name] in left_out for alias in aliases
    }
    saved = {name: checkpoint.shape(name) for name in checkpoint.names}
    # Another stage checks its own buffers.
    known = {names.get(name) for name in (*shapes, *state.buffers)}
    differences = [f"it has {name}, which the model lacks" for name in saved if name not in known]
    for name, shape in shapes.items():
        if names.get(name) not in saved and name not in omitted:
            differences.append(f"it lacks {name}")
        elif (theirs := saved.get(names[name], shape)) != shape:
            differences.append(f"its {name} is {list(theirs)}, and the model's is {list(shape)}")
    for piece in pieces:
        expected = checkpoint.contents.get("omitted_samples", {}).get(names[piece.name])
        found = _samples(piece) if expected else {}
        # One of the two may have been rounded to a half precision.
        if not all(
            math.isclose(x, expected.get(at, x), rel_tol=0.01, abs_tol=1e-4) for at, x in found.items()
        ):
            differences.append(
                f"it leaves out the frozen {piece.name}, which had other values than the model's"
            )
    if differences:
        more = f", and {len(differences) - 3} more differences" if len(differences) > 3 else ""
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} is of another model: {'; '.join(differences[:3])}{more}. "
            "Build the model that it was saved from."
        )


@torch.no_grad()
def restore_pieces(checkpoint: Checkpoint, state: ModelState, pieces: list[Piece]) -> None:
    names, keys = saved_names(checkpoint, state), checkpoint.contents["weights"]
    for piece in pieces:
        if key := keys.get(names[piece.name]):
            piece.master.copy_(checkpoint.read(key, piece.region).view(piece.master.shape))


def restore(checkpoint: Checkpoint, placement: Placement, pieces: list[Piece]) -> None:
    state = placement.state
    restore_pieces(checkpoint, state, [*pieces, *_buffers(placement)])
    saved, modules = checkpoint.contents.get("extra_state", {}), _with_extra_state(state)
    for theirs, ours in match_names(saved, modules).items():
        if ours in modules:
            modules[ours].set_extra_state(checkpoint.decode(saved[theirs]))


def _samples(piece: Piece) -> dict[str, float]:
    """Those of a few evenly spaced elements that lie in this piece, by their place in the whole."""
    size, region = math.prod(piece.whole_shape), piece.region
    places = range(0, size, max(1, -(-size // _SAMPLES))) if region.columns is None else ()
    flat = piece.master.detach().reshape(-1)
    found = {str(at): float(flat[at - region.start]) for at in places if region.start <= at < region.stop}
    return {at: value for at, value in found.items() if abs(value) < 6e4}


def _buffers(placement: Placement) -> Iterator[Piece]:
    for name in placement.state.held_buffers:
        buffer = placement.state.model.get_buffer(name)
        yield Piece(
            name, tuple(buffer.shape), Region(0, buffer.numel()), buffer, False, placement.answers_for(name)
        )


def _with_extra_state(state: ModelState) -> dict[str, nn.Module]:
    return {
        f"{name}._extra_state".lstrip("."): module
        for name, module in state.model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
