"""The tensor memory of the fullest device during a step."""

from dataclasses import asdict, dataclass
from typing import Any

from accel.backends.reporting import format_bytes
from accel.plan.fit.activations import Activations, activations
from accel.plan.fit.traffic import traffic
from accel.plan.layout import stage_blocks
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
        return ["memory on the fullest device, estimated", *lines]


@dataclass(frozen=True)
class _Share:
    """The part of the model on one stage's rank, in parameters, before any ZeRO sharding."""

    parameters: float
    blocks: int = 0
    block: float = 0
    # The token table or the head's matrix.
    table: float = 0
    first: bool = True
    last: bool = True
    # Micro-batches that wait for their backward pass at once.
    in_flight: int = 1


def estimate(settings: Settings, machine: Machine, shape: ModelShape) -> Memory:
    """For settings with no "auto" left. A model that is not accel's own has no activations here."""
    return max(
        (_on_rank(settings, machine, shape, share) for share in _shares(settings, shape)),
        key=lambda m: m.peak,
    )


def _shares(settings: Settings, shape: ModelShape) -> list[_Share]:
    model, split, stages = shape.architecture, settings.tensor_parallel, settings.pipeline
    if model is None:
        return [_Share(shape.parameters, table=shape.largest_tensor)]
    table = model.vocab * model.hidden
    shares, seen = [], set()
    for stage, blocks in enumerate(stage_blocks(model, stages)):
        first, last = stage == 0, stage == stages - 1
        if (len(blocks), first, last) in seen:
            continue  # An earlier stage of the same size has more in flight.
        seen.add((len(blocks), first, last))
        tables = first + (last and model.vocabulary_head and not (model.tied and first))
        head_rest = model.head_parameters - table * (model.vocabulary_head and not model.tied)
        rest = first * (model.embedding_parameters - table) + last * head_rest
        parameters = (len(blocks) * model.block_parameters + tables * table) / split + rest
        in_flight = stages - stage
        shares.append(
            _Share(
                parameters, len(blocks), model.block_parameters / split, table / split, first, last, in_flight
            )
        )
    return shares


def _on_rank(settings: Settings, machine: Machine, shape: ModelShape, share: _Share) -> Memory:
    ranks = machine.world_size // (settings.pipeline * settings.tensor_parallel)
    zero, model = settings.zero or 0, shape.architecture
    half = settings.precision != "fp32"
    sharded_engine = settings.engine in ("fsdp", "deepspeed")
    computed = 2 if half and (sharded_engine or settings.precision == "fp16-master") else 4
    stored = 4 if settings.engine == "fsdp" else computed
    trainable = share.parameters * shape.trainable / max(1, shape.parameters)

    weights = stored * share.parameters / (ranks if zero == 3 else 1)
    gradients = (stored if settings.engine == "deepspeed" else 4) * trainable / (ranks if zero >= 2 else 1)
    optimizer = (8 + 4 * (stored < 4)) * trainable / (ranks if zero >= 1 else 1)
    update = 4 * trainable / (ranks if zero else 1) * (settings.engine == "deepspeed")
    host = 0.0
    if not machine.capabilities.host_memory:
        if settings.offload in ("optimizer", "all"):
            host += optimizer + (update or gradients)
            optimizer = update = 0
            gradients *= zero < 2
        if settings.offload in ("parameters", "all"):
            host, weights = host + weights, 0

    step = Activations(0, 0, 0, 0, 0)
    if model:
        step = activations(model, settings, machine.capabilities, settings.micro_batch or 1, computed)
    per_block = step.hidden if settings.checkpoint_activations else step.block
    saved = share.in_flight * share.blocks * per_block + share.last * step.head
    if settings.offload_activations and not machine.capabilities.host_memory:
        host, saved = host + saved, per_block
    casts = 2 * share.parameters * (half and computed == 4)
    gathered = computed * (2 * share.block + share.table) * 2 * (zero == 3)
    passing = max(
        share.last * (step.loss + 4 * share.table),
        step.block_backward + step.block * settings.checkpoint_activations,
    )
    temporaries = casts + gathered + passing
    peak = weights + gradients + optimizer + max(saved + temporaries, update)
    return Memory(
        *map(round, (weights, gradients, optimizer, saved, max(temporaries, update), peak)),
        capacity=machine.memory_per_rank,
        host=round(host * machine.local_size),
        host_capacity=machine.host_memory,
        sent=round(traffic(settings, machine, shape).between_devices),
    )
