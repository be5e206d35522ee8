"""Splits a rank's samples into micro-batches, each weighted by its share of the global batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from accel.data.batches import count_rows, take_rows, to_device
from accel.errors import DataError
from accel.parallel import world
from accel.plan.plan import Plan

Count = Callable[[Any], Any]


@dataclass(frozen=True)
class MicroBatch:
    samples: Any
    # Its counted items over those of the global batch; 0 for a filler, which only keeps ranks in step.
    share: float
    # Its place in the step, from 1.
    number: int
    # Whether it is a filler on every rank, as when there are fewer micro-batches than pipeline stages.
    is_idle: bool = False


def split(batch: Any, count: Count | None, plan: Plan, equally_many: bool) -> tuple[list[MicroBatch], float]:
    """This rank's micro-batches and the global count. `equally_many` adds fillers where needed."""
    settings = plan.settings
    samples = count_rows(batch)
    size = settings.micro_batch or max(1, -(-samples // (settings.accumulation or settings.pipeline)))
    parts = (
        [batch] if 0 < samples <= size else [take_rows(batch, i, i + size) for i in range(0, samples, size)]
    )
    counted = [
        (part, _counted(part, count) if count else float(min(size, samples - number * size)))
        for number, part in enumerate(parts)
    ]
    # A mean over nothing is NaN, and no weight would cancel that.
    counted = [(part, items) for part, items in counted if items]

    everyone = world.gather_numbers(sum(items for _, items in counted), len(counted))
    total = sum(everyone[rank][0] for rank in plan.mesh.data_leaders)
    if not total:
        return [], 0
    lengths = [int(length) for _, length in everyone]
    filler = counted[-1][0] if counted else None
    if 0 in lengths:
        lent = to_device(filler, torch.device("cpu")) if counted else None
        lent = world.broadcast_object(lent, source=lengths.index(max(lengths)))
        filler = filler if counted else lent
    needed = max(settings.pipeline, max(lengths) if equally_many else 1)
    counted += [(filler, 0.0)] * (needed - len(counted))
    return [
        MicroBatch(part, items / total, number, is_idle=number > max(lengths))
        for number, (part, items) in enumerate(counted, 1)
    ], total


def _counted(part: Any, count: Count) -> float:
    items = count(part)
    try:
        number = float(items)
    except (TypeError, ValueError, RuntimeError):
        number = -1
    if not 0 <= number < float("inf"):
        raise DataError(
            f"count(batch) must give one number, 0 or more: the items in the loss. It gave {items!r}."
        )
    return number
