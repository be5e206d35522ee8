"""Puts engines, averages and any object with a `state_dict()` into one checkpoint, and takes them out."""

import json
import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accel.backends.ranks import current_ranks
from accel.checkpoint import Checkpoint, values, writer
from accel.checkpoint.names import match_names
from accel.checkpoint.writer import PartWriter
from accel.engines.optimizers import state as optimizer_state
from accel.engines.optimizers.average import MovingAverage
from accel.engines.saving import weights
from accel.errors import CheckpointError
from accel.parallel import world
from accel.plan.settings import Settings

if TYPE_CHECKING:
    from accel.engines.base import Engine

PathLike = str | os.PathLike[str]

log = logging.getLogger("accel")


class Entry(ABC):
    """One object in a checkpoint."""

    # The manifest key that only this kind of entry has, and what a message calls that kind.
    mark: str
    kind: str

    def collect(self) -> None:  # noqa: B027
        """Do whatever takes all ranks, before any of them can fail alone."""

    @abstractmethod
    def write(self, parts: PartWriter) -> Any:
        """Write this rank's tensors."""

    @abstractmethod
    def describe(self, by_rank: list[Any]) -> dict[str, Any]:
        """Its part of the manifest, from what `write` returned on each rank."""

    @abstractmethod
    def check(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None: ...


@dataclass
class EngineEntry(Entry):
    engine: "Engine"
    frozen: bool | None = None
    mark, kind = "optimizer", "an engine"

    def collect(self) -> None:
        engine = self.engine
        if self.frozen is None:
            self.frozen = not _is_adapter_model(engine.model)
        if engine._pending_passes and engine.rank == 0:
            log.warning(
                "The checkpoint is made in the middle of a step, and does not hold the gradients so far. A "
                "run that resumes from it will miss those batches. Save when engine.steps has changed."
            )
        engine._updater.settle()
        engine._weight_edits.carry_over()
        self._loaders = engine._positions.state(engine._place_in_data)

    def write(self, parts: PartWriter) -> Any:
        engine, first = self.engine, current_ranks().rank == 0
        return (
            weights.write(engine._placement, engine._pieces, bool(self.frozen), parts),
            optimizer_state.write(engine._updater, parts),
            values.encode(self._loaders, "::loaders", parts.add_whole) if first else None,
        )

    def describe(self, by_rank: list[Any]) -> dict[str, Any]:
        engine, updater = self.engine, self.engine._updater
        written_weights, written_state, loaders = zip(*by_rank, strict=True)
        return {
            "step": engine.steps,
            "updates": updater.updates,
            "positions": engine._positions.rows,
            "loaders": loaders[0],
            "random": {"salt": engine._scope.salt, "passes": engine._scope.passes},
            "loss_scale": updater.scaler.state() if updater.scaler else None,
            "settings": _as_json(engine.plan.settings),
            "optimizer": optimizer_state.describe(updater, written_state),
            **weights.describe(engine._state, bool(self.frozen), list(written_weights)),
        }

    def check(self, checkpoint: Checkpoint) -> None:
        engine = self.engine
        weights.check(checkpoint, engine._placement, engine._pieces)
        optimizer_state.check(checkpoint, engine._updater, weights.saved_names(checkpoint, engine._state))

    def restore(self, checkpoint: Checkpoint) -> None:
        engine, updater, contents = self.engine, self.engine._updater, checkpoint.contents
        updater.settle()
        names = weights.saved_names(checkpoint, engine._state)
        engine._take_up_unfrozen(
            [name for name in engine._state.shapes if names[name] in contents["optimizer"]["slots"]]
        )
        weights.restore(checkpoint, engine._placement, engine._pieces)
        optimizer_state.restore(checkpoint, updater, names)
        updater.updates = contents["updates"]
        if updater.scaler and contents["loss_scale"]:
            updater.scaler.restore(contents["loss_scale"])
        random = contents.get("random", {"salt": None, "passes": 0})
        engine.steps, engine._scope.salt = checkpoint.step, random["salt"]
        engine._scope.start_step(checkpoint.step, random["passes"])
        loaders = checkpoint.decode(contents.get("loaders", {}))
        engine._positions.restore(contents["positions"], loaders, engine._place_in_data)
        engine._after_load()


@dataclass
class AverageEntry(Entry):
    average: MovingAverage
    mark, kind = "decay", "an engine's moving average"

    def write(self, parts: PartWriter) -> Any:
        return weights.write(self.average.engine._placement, self.average._pieces(), False, parts)

    def describe(self, by_rank: list[Any]) -> dict[str, Any]:
        return {"decay": self.average.decay, **weights.describe(self.average.engine._state, False, by_rank)}

    def check(self, checkpoint: Checkpoint) -> None:
        # The frozen weights are the engine's, which may not be loaded yet.
        weights.check(checkpoint, self.average.engine._placement, [])

    def restore(self, checkpoint: Checkpoint) -> None:
        self.average._averages.clear()
        self.average._start_missing()
        pieces = [piece for piece in self.average._pieces() if piece.trainable]
        weights.restore_pieces(checkpoint, self.average.engine._state, pieces)


@dataclass
class ObjectEntry(Entry):
    """The first rank's state is saved, and every rank loads it."""

    name: str
    owner: Any
    mark, kind = "state", "an object's state_dict"

    def collect(self) -> None:
        self._saved = self.owner.state_dict()

    def write(self, parts: PartWriter) -> Any:
        return values.encode(self._saved, self.name, parts.add_whole) if current_ranks().rank == 0 else None

    def describe(self, by_rank: list[Any]) -> dict[str, Any]:
        return {"state": by_rank[0]}

    def check(self, checkpoint: Checkpoint) -> None:
        if not isinstance(self.owner, nn.Module):
            return

        def unread(key: str) -> Tensor:
            return torch.empty(checkpoint.contents["tensors"][key]["shape"], dtype=torch.uint8, device="cpu")

        saved = self._renamed(values.decode(checkpoint.contents["state"], unread))
        own = self.owner.state_dict()
        for name in sorted(saved.keys() | own.keys()):
            value = own.get(name)
            sized = (
                isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and "_extra_state" not in name
            )
            if name not in saved or name not in own or (sized and saved[name].shape != own[name].shape):
                raise CheckpointError(
                    f"{self.name!r} in {checkpoint.path} is of another model: they differ in {name}. "
                    "Build the model that it was saved from."
                )

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.decode(checkpoint.contents["state"])
        self.owner.load_state_dict(self._renamed(state) if isinstance(self.owner, nn.Module) else state)

    def _renamed(self, state: Any) -> Any:
        if not isinstance(state, Mapping):
            raise CheckpointError(f"{self.name!r} was not saved from a module. Pass the object that it was.")
        names = match_names(state, self.owner.state_dict())
        return state if all(old == new for old, new in names.items()) else {names[n]: state[n] for n in state}


def write_checkpoint(
    path: PathLike, entries: Mapping[str | None, Entry], extra: Mapping[str, Any] | None
) -> None:
    """An engine that is saved alone has the name None, and its keys stand at the top of the manifest."""
    folder, rank, extra = Path(path).resolve(), current_ranks().rank, dict(extra or {})
    try:
        json.dumps(extra)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"`extra` must be plain JSON values: {error}.") from error
    for entry in entries.values():
        entry.collect()
    draft = world.together(lambda: writer.begin(folder) if rank == 0 else folder)[0]

    def write_parts() -> tuple[dict[str, Any], dict[str | None, Any]]:
        parts, written = PartWriter(folder, draft, rank), {}
        for name, entry in entries.items():
            parts.key_prefix = "" if name is None else f"{name}/"
            written[name] = entry.write(parts)
        return parts.finish(), written

    try:
        listings, written = zip(*world.together(write_parts), strict=True)
        described = {name: entry.describe([own[name] for own in written]) for name, entry in entries.items()}
        contents = {**described.get(None, {"objects": described}), "extra": extra}
        world.together(lambda: writer.commit(folder, draft, list(listings), contents) if rank == 0 else None)
    finally:
        if rank == 0:
            writer.discard(draft)


def read_checkpoint(path: PathLike, entries: Mapping[str | None, Entry]) -> dict[str, Any]:
    """Check everything on all ranks, and only then change anything. Returns the checkpoint's `extra`."""
    opened: dict[str | None, Checkpoint] = {}

    def check() -> None:
        for name, entry in entries.items():
            checkpoint = opened[name] = Checkpoint(path, name)
            if len(opened) == 1:
                checkpoint.verify(current_ranks().rank, world.size())
            if "objects" not in checkpoint.contents and len(entries) > 1:
                raise CheckpointError(f"{path} holds one engine and nothing else. Use engine.load.")
            if entry.mark not in checkpoint.contents:
                raise CheckpointError(f"{name!r} in {path} is not {entry.kind}. Pass what was saved there.")
            entry.check(checkpoint)

    world.together(check)
    # A script's own objects may yet refuse, so they go first. An average follows its engine's trainable set.
    order = (ObjectEntry, EngineEntry, AverageEntry)
    for name, entry in sorted(entries.items(), key=lambda item: order.index(type(item[1]))):
        entry.restore(opened[name])
    return next(iter(opened.values())).extra


def _is_adapter_model(model: nn.Module) -> bool:
    """peft's base model comes from a checkpoint of its own."""
    peft = sys.modules.get("peft")
    return peft is not None and any(isinstance(module, peft.PeftModel) for module in model.modules())


def _as_json(settings: Settings) -> dict[str, Any]:
    plain = {field.name: getattr(settings, field.name) for field in fields(settings)}
    plain["optimizer"] = settings.optimizer if isinstance(settings.optimizer, str) else "custom"
    return json.loads(json.dumps(plain, default=str))
