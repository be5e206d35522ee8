"""What each engine holds of weights, gradients and optimizer state, and what it needs to move them."""

from dataclasses import dataclass, replace

from accel.plan.fit.share import Share
from accel.plan.machine import Machine
from accel.plan.settings import Settings

# Elements that accel's multi-tensor optimizers update at once.
_UPDATE_BUCKET = 2**24
# DeepSpeed's defaults: stage 0 reduces this many elements at once, and stage 3 keeps about this many
# weights gathered between the forward and the backward pass.
_DEEPSPEED_CHUNK = 500_000_000


@dataclass(frozen=True)
class State:
    """Bytes on one rank."""

    weights: float
    gradients: float
    optimizer: float
    # Bytes of a weight as the model computes with it.
    weight_size: int
    # Whether the gradients' memory stays allocated between steps.
    gradients_stay: bool = False
    # Whole weights that stay gathered from the end of the forward pass into the backward pass.
    gathered: float = 0
    # A second copy of those that are being gathered.
    in_gathering: float = 0
    # Needed throughout both passes; throughout the backward pass; at its end; and during the update.
    in_passes: float = 0
    in_backward: float = 0
    in_reduction: float = 0
    in_update: float = 0
    host: float = 0


def model_state(settings: Settings, machine: Machine, share: Share, reduce_bucket: int | None) -> State:
    """`reduce_bucket` is a DeepSpeed config's, in elements."""
    ranks = machine.world_size // (settings.pipeline * settings.tensor_parallel)
    if settings.engine == "fsdp":
        state = _fsdp(settings, machine, share, ranks)
    elif settings.engine == "deepspeed" and settings.zero:
        state = _zero(settings, machine, share, ranks, reduce_bucket or settings.bucket_mb * 2**20 / 4)
    else:
        state = _replicated(settings, machine, share, ranks)
    if settings.offload in ("optimizer", "all") and not machine.capabilities.host_memory:
        return state
    updated = share.trainable / (ranks if settings.zero else 1)
    return replace(state, in_update=state.in_update + _kernel_needs(settings, machine, share, updated))


def _replicated(settings: Settings, machine: Machine, share: Share, ranks: int) -> State:
    """single, ddp, DeepSpeed's stage 0, and a split model."""
    size = 2 if settings.precision == "fp16-master" else 4
    gradients, widening = size * share.trainable, (4 - size) * (share.trainable + share.largest)
    optimizer = (8 + 4 * (size < 4)) * share.trainable / (ranks if settings.zero else 1)
    weights = size * share.parameters - (size - 2) * share.frozen_halves
    state = State(weights, gradients, optimizer, size, in_update=widening)
    whole_model = ranks == machine.world_size
    if settings.engine in ("single", "model-parallel"):
        return state
    if settings.engine == "ddp" and whole_model and not settings.delay_allreduce:
        # Until the last micro-batch, gradients add up outside the buckets.
        doubled = gradients * ((settings.accumulation or 1) > 1)
        return replace(
            state, gradients_stay=True, in_passes=doubled, in_update=4 * (size < 4) * share.trainable
        )
    bucket = size * _DEEPSPEED_CHUNK if settings.engine == "deepspeed" else settings.bucket_mb * 2**20
    # The next bucket is filled before the last one is let go.
    flat = min(gradients, 2 * max(bucket, size * share.largest))
    return replace(state, in_update=max(widening, flat) if whole_model else widening + flat)


def _fsdp(settings: Settings, machine: Machine, share: Share, ranks: int) -> State:
    size = 4 if settings.precision == "fp32" else 2
    # A unit's whole gradients, their fp32 copy and its reduced part; gloo reduces a further whole copy.
    reducing = size + 4 + (4 if machine.capabilities.collective_backend == "gloo" else 4 / ranks)
    trains = share.trainable / share.parameters
    state = State(
        weights=(4 * share.parameters - 2 * share.frozen_halves) / ranks,
        gradients=4 * share.trainable / ranks,
        optimizer=8 * share.trainable / ranks,
        weight_size=size,
        in_passes=size * share.ends,
        in_backward=(2 * size + trains * size) * share.block,
        in_reduction=max((trains * reducing + size) * share.block, (trains * reducing - size) * share.ends),
    )
    if settings.offload == "none" or machine.capabilities.host_memory:
        return state
    return replace(
        state, weights=0, gradients=0, optimizer=0, host=state.weights + state.gradients + state.optimizer
    )


def _zero(settings: Settings, machine: Machine, share: Share, ranks: int, bucket_elements: float) -> State:
    size, stage = (4 if settings.precision == "fp32" else 2), settings.zero
    own, bucket = share.trainable / ranks, size * min(bucket_elements, share.parameters)
    gathered = size * min(share.parameters, _DEEPSPEED_CHUNK + share.block + share.ends) * (stage == 3)
    state = State(
        weights=size * share.parameters / (ranks if stage == 3 else 1),
        gradients=size * (share.trainable if stage == 1 else own),
        # Stages 1 and 2 keep masters beside the weights even in fp32.
        optimizer=(8 if stage == 3 and size == 4 else 12) * own,
        weight_size=size,
        gradients_stay=stage == 3,
        in_passes=bucket * (stage == 3),
        gathered=gathered,
        in_gathering=min(gathered, bucket + size * share.block),
        in_backward=size * share.block if stage == 3 else bucket,
        in_reduction=bucket * (2 if stage == 2 else 1),
        # The rank's gradients are flattened, and then widened to fp32.
        in_update=(size + 4 * (size < 4)) * own,
    )
    if machine.capabilities.host_memory:
        return state
    if settings.offload in ("optimizer", "all"):
        kept = state.gradients * (stage == 1)
        state = replace(state, gradients=kept, optimizer=0, in_update=0, host=(12 + 4 + size) * own)
    if settings.offload in ("parameters", "all"):
        state = replace(state, weights=0, host=state.host + state.weights)
    return state


def _kernel_needs(settings: Settings, machine: Machine, share: Share, updated: float) -> float:
    """The optimizer's own temporaries, when it updates this many parameters."""
    if settings.optimizer_kernel == "npu-fused":
        return 12 * updated
    if settings.optimizer_kernel != "multi-tensor":
        return 0
    bucket = 4 * min(updated, _UPDATE_BUCKET + share.largest)
    if settings.optimizer != "lamb":
        return bucket * (3 if settings.optimizer == "bert-adam" else 1 + (settings.optimizer == "adam"))
    if "lamb_direction" in machine.capabilities.fused_kernels:
        return 0
    # Shards keep every direction until their norms have been summed.
    return bucket + (4 * updated if updated < share.trainable else bucket)
