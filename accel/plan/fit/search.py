"""Finding the cheapest layout that fits."""

from collections.abc import Collection, Iterator
from typing import Any

from accel.backends.reporting import format_bytes
from accel.errors import SettingsError
from accel.plan.batch import ceil_div, choose_batch
from accel.plan.draft import Draft
from accel.plan.ds_config.passed_on import reduce_bucket
from accel.plan.engine import why_not
from accel.plan.fit.estimate import Memory, estimate
from accel.plan.fit.traffic import cost
from accel.plan.layout import splits
from accel.plan.optimizer import choose_optimizer
from accel.plan.shape import ModelShape

LAYOUT = ("engine", "zero", "offload", "pipeline", "tensor_parallel", "checkpoint_activations")


def finish(start: Draft, shape: ModelShape, keep_micro_batch: bool) -> tuple[Draft, Memory]:
    """Settle the batch and the optimizer on this layout, halving the micro-batch until it has headroom."""
    draft = start.fork()
    choose_batch(draft)
    choose_optimizer(draft)
    memory = estimate(draft.settings, draft.machine, shape, reduce_bucket(draft))
    batch, micro = draft.settings.batch, draft.settings.micro_batch
    if keep_micro_batch or batch is None or micro is None or shape.architecture is None:
        return draft, memory
    rows = ceil_div(batch, draft.data_parallel)
    while micro > 1 and not memory.has_headroom:
        reason = f"{micro} rows at a time would need {format_bytes(memory.peak)}"
        passes = ceil_div(rows, ceil_div(micro, 2))
        micro = ceil_div(rows, passes)
        draft.choose("micro_batch", micro, reason)
        draft.choose("accumulation", passes, f"{rows} rows on a rank, {micro} at a time")
        memory = estimate(draft.settings, draft.machine, shape, reduce_bucket(draft))
    return draft, memory


def fitting(
    start: Draft, shape: ModelShape, fixed: Collection[str], reason: str
) -> Iterator[tuple[Draft, Memory]]:
    """The layouts with headroom that leave the settings in `fixed` as they are in `start`."""
    for layout in _layouts(start, shape):
        changes = {name: value for name, value in layout.items() if value != getattr(start.settings, name)}
        if any(name in fixed for name in changes):
            continue
        trial = start.fork()
        for name, value in layout.items():
            # The first reasons for the engine and the stage were about another layout.
            if name in changes or (changes and name in start.reasons and name not in fixed):
                trial.choose(name, value, reason if name in changes else "as the rest of the layout needs")
        try:
            draft, memory = finish(trial, shape, "micro_batch" in fixed)
        except SettingsError:
            continue  # The batch or the optimizer that was asked for rules this one out.
        if memory.has_headroom:
            yield draft, memory


def cheapest(
    start: Draft, shape: ModelShape, fixed: Collection[str], reason: str
) -> tuple[Draft, Memory] | None:
    found = fitting(start, shape, fixed, reason)
    return min(found, key=lambda pair: cost(pair[0].settings, start.machine, shape), default=None)


def _layouts(draft: Draft, shape: ModelShape) -> Iterator[dict[str, Any]]:
    machine = draft.machine
    world, unsupported = machine.world_size, machine.capabilities.unsupported_engines
    options = [("ddp" if world > 1 else "single", 0, "none", 1, 1), ("fsdp", 3, "none", 1, 1)]
    options += [("deepspeed", stage, "none", 1, 1) for stage in (1, 2, 3)]
    if not machine.capabilities.host_memory:
        options += [("deepspeed", stage, "optimizer", 1, 1) for stage in (2, 3)]
        options += [(engine, 3, "all", 1, 1) for engine in ("deepspeed", "fsdp")]
    for stages, split in splits(shape, world, machine.local_size)[1:] if shape.architecture else ():
        if (stages > 1 and "pipeline" in unsupported) or (split > 1 and "tensor-parallel" in unsupported):
            continue
        if stages * split == world:
            options.append(("model-parallel", 0, "none", stages, split))
        else:
            options += [("ddp", 0, "none", stages, split), ("fsdp", 3, "none", stages, split)]
    for option in options:
        if not why_not(draft, option[0]):
            for recompute in (
                (False, True) if shape.architecture else (draft.settings.checkpoint_activations,)
            ):
                yield dict(zip(LAYOUT, (*option, recompute), strict=True))
