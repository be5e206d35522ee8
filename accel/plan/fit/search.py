"""Finding the cheapest layout that fits."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from accel.backends.reporting import format_bytes
from accel.errors import SettingsError
from accel.plan.choose.batch import ceil_div, choose_batch
from accel.plan.choose.engine import why_not
from accel.plan.choose.optimizer import choose_optimizer
from accel.plan.draft import Draft
from accel.plan.ds_config.passed_on import reduce_bucket
from accel.plan.engines import DDP, DEEPSPEED, ENGINES, FSDP, MODEL_PARALLEL, SINGLE
from accel.plan.fit.cost import cost
from accel.plan.fit.estimate import Memory, estimate
from accel.plan.fit.job import Job
from accel.plan.layout import splits


class Layout(NamedTuple):
    """The settings that decide where tensors are kept, and do not change what is learnt."""

    engine: str
    zero: int = 0
    offload: str = "none"
    pipeline: int = 1
    tensor_parallel: int = 1
    shards: int = 1
    checkpoint_activations: bool = False


LAYOUT = Layout._fields


def job_of(draft: Draft) -> Job:
    return Job(draft.settings, draft.machine, draft.shape, reduce_bucket(draft))


def finish(start: Draft, keep_micro_batch: bool) -> tuple[Draft, Memory]:
    """Settle the batch and the optimizer on this layout, halving the micro-batch until it has headroom."""
    draft = start.fork()
    choose_batch(draft)
    choose_optimizer(draft)
    memory = estimate(job_of(draft))
    batch, micro = draft.settings.batch, draft.settings.micro_batch
    if keep_micro_batch or batch is None or micro is None or draft.shape.architecture is None:
        return draft, memory
    samples = ceil_div(batch, draft.mesh.data_parallel)
    while micro > 1 and not memory.has_headroom:
        reason = f"{micro} samples at a time would need {format_bytes(memory.peak)}"
        passes = ceil_div(samples, ceil_div(micro, 2))
        micro = ceil_div(samples, passes)
        draft.choose("micro_batch", micro, reason)
        draft.choose("accumulation", passes, f"{samples} samples on a rank, {micro} at a time")
        memory = estimate(job_of(draft))
    return draft, memory


def fitting(start: Draft, fixed: Collection[str], reason: str) -> Iterator[tuple[Draft, Memory]]:
    """The layouts with headroom that leave the settings in `fixed` as they are in `start`."""
    for layout in _layouts(start):
        changed = {name for name, value in layout._asdict().items() if value != getattr(start.settings, name)}
        if not changed.isdisjoint(fixed):
            continue
        trial = start.fork()
        for name, value in layout._asdict().items():
            if name in changed:
                trial.choose(name, value, reason)
            elif changed and name in start.reasons and name not in fixed:
                # Its first reason was about another layout.
                trial.choose(name, value, "as the rest of the layout needs")
        try:
            draft, memory = finish(trial, "micro_batch" in fixed)
        except SettingsError:
            continue  # The batch or the optimizer that was asked for rules this one out.
        if memory.has_headroom:
            yield draft, memory


def cheapest(start: Draft, fixed: Collection[str], reason: str) -> tuple[Draft, Memory] | None:
    # What splitting a model costs depends on the activations, and it changes which samples a rank must be
    # given. So where a script decides the batch, or the activations are unknown, it is the last resort.
    knows_step = start.shape.architecture is not None and start.settings.batch is not None

    def rank(found: tuple[Draft, Memory]) -> tuple[bool, float]:
        return found[0].mesh.is_split and not knows_step, cost(job_of(found[0]))

    return min(fitting(start, fixed, reason), key=rank, default=None)


def _layouts(draft: Draft) -> Iterator[Layout]:
    machine, unsupported = draft.machine, draft.capabilities.unsupported_engines
    recomputations = (False, True) if draft.shape.architecture else (draft.settings.checkpoint_activations,)
    for stages, tensor in splits(draft.shape, machine.world_size, machine.local_size):
        if (stages > 1 and "pipeline" in unsupported) or (tensor > 1 and "tensor-parallel" in unsupported):
            continue
        for layout in _data_parallel_layouts(draft, stages, tensor):
            if not why_not(draft, ENGINES[layout.engine], stages * tensor > 1):
                for recompute in recomputations:
                    yield layout._replace(
                        pipeline=stages, tensor_parallel=tensor, checkpoint_activations=recompute
                    )


def _data_parallel_layouts(draft: Draft, stages: int, tensor: int) -> Iterator[Layout]:
    """The ways in which the remaining ranks can share the batch, simplest first."""
    is_split, ranks = stages * tensor > 1, draft.machine.world_size // (stages * tensor)
    can_offload = not draft.capabilities.host_memory or draft.settings.offload != "none"
    yield Layout((DDP if ranks > 1 else MODEL_PARALLEL if is_split else SINGLE).name)
    # Sharding inside a node keeps the traffic of every micro-batch off the network.
    sizes = (ranks, draft.machine.local_size // tensor, draft.request.settings.shards or ranks)
    for shards in dict.fromkeys(size for size in sizes if ranks % size == 0):
        if shards > 1 or draft.request.settings.shards == 1:
            yield Layout(FSDP.name, 3, shards=shards)
    if not is_split:
        yield from (Layout(DEEPSPEED.name, stage) for stage in (1, 2, 3))
    if can_offload and not is_split:
        yield from (Layout(DEEPSPEED.name, stage, "optimizer") for stage in (2, 3))
        yield Layout(DEEPSPEED.name, 3, "all")
    if can_offload:
        for shards in dict.fromkeys(size for size in sizes if ranks % size == 0):
            yield Layout(FSDP.name, 3, "all", shards=shards)
