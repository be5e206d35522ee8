"""The tensor memory of the fullest device during a step."""

from dataclasses import asdict, dataclass, replace

from accel.backends.reporting import format_bytes
from accel.plan.fit.activations import activations
from accel.plan.fit.job import Job
from accel.plan.fit.share import Share
from accel.plan.fit.state import model_state
from accel.plan.fit.traffic import traffic
from accel.plan.layout import pipeline_rounds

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

    def to_json(self) -> dict[str, int | bool]:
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


def estimate(job: Job) -> Memory:
    """For a model without an architecture, activations and their traffic are left out."""
    model = job.shape.architecture
    hidden = model.seq_len * model.hidden if model else 0
    sent = round(max(traffic(job, share, hidden).between_devices for share in job.shares))
    stages = [_on_rank(job, share, sent) for share in job.shares]
    fullest = max(stages, key=lambda memory: memory.peak)
    return replace(fullest, host=max(memory.host for memory in stages))


def _on_rank(job: Job, share: Share, sent: int) -> Memory:
    settings, shape, model, size = job.settings, job.shape, job.shape.architecture, job.weight_size
    trains = shape.trainable > shape.parameters / 2
    state, step = model_state(job, share), activations(job, frozen=not trains)

    # Autocast keeps a half copy of each weight that a block has used.
    casts = 2 * share.block if model and size > job.compute_size and settings.tile_linear == 1 else 0
    block, recomputed = step.block + casts, settings.checkpoint_activations
    waiting = share.depth * share.blocks
    saved = waiting * (step.hidden if recomputed else step.block)
    kept, host = saved if recomputed else waiting * block, state.host
    if settings.offload_activations and not job.capabilities.host_memory:
        host, saved, kept, recomputed = host + kept, 0, 0, True
    saved += step.head if share.last else 0

    # Gradients of earlier micro-batches, which later ones add to.
    earlier = state.gradients if state.gradients_stay or job.micro_batches > share.depth else 0
    head_gradient = share.table if model and model.vocabulary_head and share.last and trains else 0
    # A tied head's gradient waits for the embedding's. An untied one becomes, or joins, its weight's own.
    tied = bool(model and model.tied and share.first and share.last)
    head_waits = size * head_gradient if tied or not earlier else 0
    embedding_gradients = (
        size * share.table * [tied, bool(earlier)].count(True) if share.first and trains else 0
    )
    block_gradients = size * share.block if trains else 0
    # The largest matrix is about a third of a block.
    backward = step.block_backward + block_gradients / 3 + state.in_backward

    # The peak comes at one of five moments. These are without the weights and the optimizer state.
    links = step.hidden * _pipeline_buffers(job, share)
    passing = links + state.in_passes + state.gathered
    chunked_gradient = 4 * head_gradient if settings.tensor_parallel == 1 else 0
    loss = step.head + step.loss + chunked_gradient if share.last else 0
    at_loss = passing + earlier + kept + max(loss, state.in_gathering)
    at_last_block = passing + earlier + kept + (block if recomputed else 0) + head_waits + backward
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
        capacity=job.machine.memory_per_rank,
        host=round(host * job.machine.local_size),
        host_capacity=job.machine.host_memory,
        sent=sent,
    )


def _pipeline_buffers(job: Job, share: Share) -> int:
    """Hidden tensors: one from each neighbour for every micro-batch of a round, and those just sent."""
    passes = max(job.micro_batches, job.mesh.pipeline)
    in_round = -(-passes // pipeline_rounds(passes, job.mesh.pipeline))
    return share.neighbours * in_round + (0 if share.last else share.depth + 1)
