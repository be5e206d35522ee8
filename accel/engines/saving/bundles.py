"""`accel.save` and `accel.load`: several objects in one checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from accel.data.loader import Loader
from accel.engines.base import Engine
from accel.engines.optimizers.average import MovingAverage
from accel.engines.optimizers.binding import updater_of
from accel.engines.saving.entries import (
    AverageEntry,
    EngineEntry,
    Entry,
    ObjectEntry,
    PathLike,
    read_checkpoint,
    write_checkpoint,
)
from accel.engines.step.scope import engine_of
from accel.errors import CheckpointError
from accel.plan.spelling import names_keywords


def save(path: PathLike, objects: Mapping[str, Any], extra: Mapping[str, Any] | None = None) -> None:
    """Write `objects` into one checkpoint, which appears whole or not at all. Every rank must call it.

    Args:
        path: The checkpoint's folder. An earlier checkpoint there is replaced.
        objects: By name, engines, their moving averages, and anything with `state_dict()` and
            `load_state_dict()`. An engine includes its model, optimizer, schedulers and loaders.
        extra: JSON values, which `load` returns.

    Example:
        ```python
        accel.save("checkpoint", {"generator": generator, "critic": critic, "ema": ema}, {"epoch": 3})
        ```
    """
    write_checkpoint(path, _entries(objects), extra)


@names_keywords()
def load(path: PathLike, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Restore objects from a checkpoint of `save`, and return its `extra`. Every rank must call it.

    Args:
        path: The checkpoint's folder.
        objects: By the names under which they were saved. They may be fewer than were saved.

    Example:
        ```python
        extra = accel.load("checkpoint", {"generator": generator, "critic": critic, "ema": ema})
        ```
    """
    return read_checkpoint(path, _entries(objects))


def _entries(objects: Mapping[str, Any]) -> dict[str | None, Entry]:
    if not isinstance(objects, Mapping) or not objects:
        raise CheckpointError('Name the objects in a dict, as in {"model": engine, "ema": ema}.')
    engines = [one for one in objects.values() if isinstance(one, Engine)]
    entries: dict[str | None, Entry] = {}
    for name, one in objects.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise CheckpointError(f"An object's name is some text without a slash, not {name!r}.")
        if isinstance(one, Engine):
            entries[name] = EngineEntry(one)
        elif isinstance(one, MovingAverage):
            entries[name] = AverageEntry(one)
        elif any(_is_part_of(engine, one) for engine in engines):
            continue
        elif _has_an_engine(one):
            raise CheckpointError(
                f"{name!r} belongs to an engine, which may have sharded it. Pass the engine."
            )
        elif hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
            entries[name] = ObjectEntry(name, one)
        else:
            raise CheckpointError(
                f"{name!r} is a {type(one).__name__}, which has no state_dict and load_state_dict. "
                "Put numbers and text in extra=, which accel.load returns."
            )
    return entries


def _is_part_of(engine: Engine, one: Any) -> bool:
    if isinstance(one, Loader):
        return one.context.positions is engine._positions
    updater = engine._updater
    return any(one is part for part in (engine.model, *updater.optimizers, *updater.rates.schedulers))


def _has_an_engine(one: Any) -> bool:
    if isinstance(one, nn.Module):
        return any(map(engine_of, one.modules()))
    return isinstance(one, Loader) or (isinstance(one, Optimizer) and bool(updater_of(one)))
