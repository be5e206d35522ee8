"""The tensor memory of the fullest device during a step."""

from dataclasses import asdict, dataclass
from typing import Any

from accel.backends.reporting import format_bytes
from accel.plan.fit.activations import Activations, activations
from accel.plan.fit.share import Share, shares
from accel.plan.fit.state import model_state
from accel.plan.fit.traffic import traffic
from accel.plan.layout import pipeline_rounds
from accel.plan.machine import Machine
from accel.plan.settings import Settings
from accel.plan.shape import ModelShape

# The planner leaves this much for the device's runtime, fragmentation and its own error.
HEADROOM = 0.1
_PARTS = ("weights", "gradients", "optimizer", "activations", "temporaries")


@dataclass(frozen=True)
class Memory:
    """Bytes. Each part is at its largest, and they are not all so at once: `peak` can be below their sum."""

    weights: int
    gradients: int
    # The moments, and the fp32 masters where the weights are half.
    optimizer: int
    activations: int
    temporaries: int
    peak: int
    capacity: int
    # What offload keeps on one node's host, and that host's memory.
    host: int
    host_capacity: int
    # What one device sends to others in a step.
    sent: int
    # By a run with shapes only, which `accel plan --script` makes.
    measured: bool = False

    @property
    def fits(self) -> bool:
        return self.peak <= self.capacity and self.host <= self.host_capacity

    @property
    def has_headroom(self) -> bool:
        return (
            self.peak <= (1 - HEADROOM) * self.capacity and self.host <= (1 - HEADROOM) * self.host_capacity
        )

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "fits": self.fits}

    def lines(self) -> list[str]:
        verdict = "fits" if self.has_headroom else "fits, barely" if self.fits else "does not fit"
        rows = [(part, getattr(self, part), "") for part in _PARTS]
        rows.append(("peak", self.peak, f"of {format_bytes(self.capacity)}: {verdict}"))
        if self.host:
            rows.append(("host, per node", self.host, f"of {format_bytes(self.host_capacity)}"))
        if self.sent:
            rows.append(("sent per step", self.sent, ""))
        lines = [f"  {name:14} {format_bytes(size):>9}  {remark}".rstrip() for name, size, remark in rows]
        how = "rank 0, measured with shapes only" if self.measured else "the fullest device, estimated"
        return [f"memory on {how}", *lines]


def estimate(settings: Settings, machine: Machine, shape: ModelShape, reduce_bucket: int | None) -> Memory:
    """For settings with no "auto" left. A model that is not accel's own has no activations here."""
    sent = round(traffic(settings, machine, shape).between_devices)
    stages = (
        _on_rank(settings, machine, shape, share, reduce_bucket, sent) for share in shares(settings, shape)
    )
    return max(stages, key=lambda memory: memory.peak)


def _on_rank(
    settings: Settings,
    machine: Machine,
    shape: ModelShape,
    share: Share,
    reduce_bucket: int | None,
    sent: int,
) -> Memory:
    model, capabilities, passes = shape.architecture, machine.capabilities, settings.accumulation or 1
    state = model_state(settings, machine, share, reduce_bucket)
    size, trains = state.weight_size, shape.trainable > shape.parameters / 2
    step = activations(model, settings, capabilities, size, frozen=not trains) if model else Activations()

    # Autocast keeps a half copy of each weight that a block has used.
    casts = 2 * share.block * (settings.precision != "fp32" and size == 4 and settings.tile_linear == 1)
    block, recomputed = step.block + casts, settings.checkpoint_activations
    waiting = share.depth * share.blocks
    saved = waiting * (step.hidden if recomputed else step.block)
    kept, host = saved + waiting * casts * (not recomputed), state.host
    if settings.offload_activations and not capabilities.host_memory:
        host, saved, kept, recomputed = host + kept, 0, 0, True
    saved += share.last * step.head

    # Gradients of earlier micro-batches, which later ones add to.
    earlier = state.gradients * (state.gradients_stay or passes > share.depth)
    head_gradient = share.table * bool(model and model.vocabulary_head and share.last and trains)
    # A tied head's gradient waits for the embedding's. An untied one becomes, or joins, its weight's own.
    tied = bool(model and model.tied and share.first and share.last)
    head_waits = size * head_gradient * (tied or not earlier)
    embedding_gradients = size * share.table * (share.first and trains) * (tied + bool(earlier))
    block_gradients = size * share.block * trains
    # The largest matrix is about a third of a block.
    backward = step.block_backward + block_gradients / 3 + state.in_backward

    # The peak comes at one of five moments. These are without the weights and the optimizer state.
    links = step.hidden * _pipeline_buffers(settings, share)
    passing = links + state.in_passes + state.gathered
    chunked_gradient = 4 * head_gradient * (settings.tensor_parallel == 1)
    loss = share.last * (step.head + step.loss) + chunked_gradient
    at_loss = passing + earlier + kept + max(loss, state.in_gathering)
    at_last_block = passing + earlier + kept + block * recomputed + head_waits + backward
    others_waiting = kept * (share.depth - 1) / share.depth
    so_far = earlier or state.gradients - block_gradients
    at_first_block = links + state.in_passes + so_far + others_waiting + block + backward
    at_embedding = links + state.in_passes + state.gradients + max(embedding_gradients, state.in_reduction)
    at_update = links + state.gradients + state.in_update
    busiest = max(at_loss, at_last_block, at_first_block, at_embedding, at_update)
    temporaries = max(
        max(at_loss, at_last_block) - earlier - saved,
        max(at_embedding, at_update, at_first_block - saved) - state.gradients,
    )
    return Memory(
        weights=round(state.weights),
        gradients=round(state.gradients),
        optimizer=round(state.optimizer),
        activations=round(saved),
        temporaries=round(temporaries),
        peak=round(state.weights + state.optimizer + busiest),
        capacity=machine.memory_per_rank,
        host=round(host * machine.local_size),
        host_capacity=machine.host_memory,
        sent=sent,
    )


def _pipeline_buffers(settings: Settings, share: Share) -> int:
    """Hidden tensors: one from each neighbour for every micro-batch of a round, and those just sent."""
    passes = max(settings.accumulation or 1, settings.pipeline)
    in_round = -(-passes // pipeline_rounds(passes, settings.pipeline))
    return (2 - share.first - share.last) * in_round + (share.depth + 1) * (not share.last)
