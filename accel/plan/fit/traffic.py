"""What a step sends, and a rough cost by which layouts are ranked."""

from dataclasses import dataclass

from accel.plan.layout import pipeline_rounds, stage_blocks
from accel.plan.machine import Machine
from accel.plan.settings import Settings
from accel.plan.shape import ModelShape

# Arithmetic operations that take as long as moving one byte: about 150 TFLOP/s against 150, 15 and 10 GB/s.
_INSIDE_NODE, _BETWEEN_NODES, _TO_HOST = 1_000, 10_000, 15_000
# The same for updating one parameter on the host, which a node's ranks share: about 10⁹ a second.
_HOST_UPDATE = 150_000
# A pass over fewer tokens than this leaves a device about half idle.
_BUSY_TOKENS = 512


@dataclass(frozen=True)
class Traffic:
    """Bytes that one device sends in a step, with ring collectives."""

    data: float
    pipeline: float
    tensor: float
    host: float

    @property
    def between_devices(self) -> float:
        return self.data + self.pipeline + self.tensor


def traffic(settings: Settings, machine: Machine, shape: ModelShape) -> Traffic:
    stages, split, zero = settings.pipeline, settings.tensor_parallel, settings.zero or 0
    ranks = machine.world_size // (stages * split)
    passes = settings.accumulation or 1
    product = 4 if settings.precision == "fp32" else 2
    wire = product if settings.engine in ("fsdp", "deepspeed") else 4
    gradients = (wire if settings.engine == "deepspeed" else 4) * shape.trainable / (stages * split)
    if zero == 3:
        # Weights are gathered for the forward pass, and again for the backward pass.
        moved = passes * (2 * wire * shape.parameters + gradients)
    elif zero == 2:
        moved = (passes + 1) * gradients
    else:
        # An all-reduce is a reduce-scatter and an all-gather. A split model's ZeRO 1 then shares the weights.
        moved = (3 if zero and settings.engine == "ddp" else 2) * gradients
    host = 0.0
    if settings.offload in ("optimizer", "all"):
        host += (passes + 1) * gradients / ranks
    if settings.offload in ("parameters", "all"):
        host += 2 * passes * wire * shape.parameters / ranks

    pipeline = tensor = 0.0
    if model := shape.architecture:
        hidden = _rows(settings, ranks) * model.seq_len * model.hidden
        pipeline = min(2, stages - 1) * 4 * hidden
        if stages > 1 and model.tied:
            pipeline += 4 * model.vocab * model.hidden / split
        reductions = (6 if settings.checkpoint_activations else 4) * -(-model.layers // stages)
        tensor = reductions * 2 * (split - 1) / split * product * hidden
    return Traffic(moved * (ranks - 1) / ranks, pipeline, tensor, host)


def cost(settings: Settings, machine: Machine, shape: ModelShape) -> float:
    """The time of a step on the busiest device, in arithmetic operations, with no overlap."""
    stages, split, model = settings.pipeline, settings.tensor_parallel, shape.architecture
    ranks, passes = machine.world_size // (stages * split), settings.accumulation or 1
    work = 0.0
    if model:
        tokens = _rows(settings, ranks) * model.seq_len + passes * _BUSY_TOKENS
        busiest = max(map(len, stage_blocks(shape, stages))) / model.layers
        work = (8 if settings.checkpoint_activations else 6) * shape.parameters * busiest / split * tokens
    sent = traffic(settings, machine, shape)
    link = _BETWEEN_NODES if machine.world_size > machine.local_size else _INSIDE_NODE
    # A pipeline idles while it fills and drains.
    stretch = (max(passes, stages) + pipeline_rounds(passes, stages) * (stages - 1)) / passes
    on_host = sent.host * _TO_HOST
    if settings.offload in ("optimizer", "all"):
        on_host += shape.trainable * machine.local_size / machine.world_size * _HOST_UPDATE
    return (work + sent.tensor * _INSIDE_NODE) * stretch + (sent.data + sent.pipeline) * link + on_host


def _rows(settings: Settings, ranks: int) -> int:
    return -(-settings.batch // ranks) if settings.batch else settings.micro_batch or 1
