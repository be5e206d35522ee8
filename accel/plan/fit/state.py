"""What each engine holds of weights, gradients and optimizer state, and what it needs to move them."""

from dataclasses import dataclass, replace

from accel.backends.optimizer_kernels import MULTI_TENSOR, optimizer_kernel
from accel.backends.sizes import UPDATE_BUCKET
from accel.plan.choose.precision import dtype_of
from accel.plan.engines import DDP, DEEPSPEED
from accel.plan.fit.job import Job
from accel.plan.fit.share import Share

# DeepSpeed's defaults: stage 0 reduces this many elements at once, and stage 3 keeps about this many
# weights gathered between the forward and the backward pass.
_DEEPSPEED_CHUNK = 500_000_000
# Bytes for each parameter.
_FP32, _MOMENTS = 4, 8


@dataclass(frozen=True)
class State:
    """Bytes on one rank."""

    weights: float
    gradients: float
    optimizer: float
    # Whether the gradients' memory stays allocated between steps.
    gradients_stay: bool = False
    # Whole weights that stay gathered from the end of the forward pass into the backward pass.
    gathered: float = 0
    # A second copy of those that are being gathered.
    in_gathering: float = 0
    # The next block's weights, which fsdp gathers ahead, and the last block's gradients on their way out.
    prefetched: float = 0
    last_reduced: float = 0
    # Needed throughout both passes; in each block's backward pass; to reduce a block's gradients; to reduce
    # those that are left at the end; and during the update.
    in_passes: float = 0
    in_backward: float = 0
    in_block_reduction: float = 0
    in_reduction: float = 0
    in_update: float = 0
    host: float = 0


def model_state(job: Job, share: Share) -> State:
    if job.on_fsdp:
        state, updated = _fsdp(job, share), share.trainable / job.mesh.shards
    elif job.on_zero:
        state, updated = _zero(job, share), share.trainable / job.mesh.data_parallel
    else:
        state, updated = _replicated(job, share), share.trainable
    if job.settings.offloads_optimizer and not job.capabilities.host_memory:
        return state
    return replace(state, in_update=state.in_update + _optimizer_temporaries(job, share, updated))


def _frozen_halves(job: Job, share: Share) -> float:
    """How many of this rank's frozen parameters stay in half precision."""
    halves = dict(job.shape.frozen_halves).get(dtype_of(job.settings.precision), 0)
    return halves * share.parameters / max(1, job.shape.parameters)


def _replicated(job: Job, share: Share) -> State:
    """Every engine that shards nothing: each rank holds all of its share."""
    settings, size = job.settings, job.weight_size
    has_masters = size < _FP32
    gradients = size * share.trainable
    widening = (_FP32 - size) * (share.trainable + share.largest_tensor)
    state = State(
        weights=size * share.parameters - (size - 2) * _frozen_halves(job, share),
        gradients=gradients,
        optimizer=(_MOMENTS + (_FP32 if has_masters else 0)) * share.trainable,
        in_update=widening,
    )
    if not job.engine.data_parallel:
        return state
    if job.engine is DDP and not settings.delay_allreduce:
        return replace(
            state,
            gradients_stay=True,
            # Until the last micro-batch, gradients add up outside the buckets.
            in_passes=gradients if job.micro_batches > 1 else 0,
            in_update=_FP32 * share.trainable if has_masters else 0,
        )
    bucket = size * _DEEPSPEED_CHUNK if job.engine is DEEPSPEED else settings.bucket_mb * 2**20
    # The next bucket is filled before the last one is let go.
    buckets = min(gradients, 2 * max(bucket, size * share.largest_tensor))
    return replace(state, in_update=max(widening, buckets))


def _fsdp(job: Job, share: Share) -> State:
    size, shards = job.weight_size, job.mesh.shards
    trained = share.trainable / max(1, share.parameters)
    # A unit's gradients are copied to fp32, freed, and reduced to a shard. gloo reduces a further whole copy.
    reduced = _FP32 if job.capabilities.collective_backend == "gloo" and shards > 1 else 0
    reducing = trained * (_FP32 + max(size, _FP32 / shards + reduced))
    state = State(
        weights=(_FP32 * share.parameters - 2 * _frozen_halves(job, share)) / shards,
        gradients=_FP32 * share.trainable / shards,
        optimizer=_MOMENTS * share.trainable / shards,
        prefetched=size * share.block if shards > 1 else 0,
        last_reduced=_FP32 * trained * share.block,
        in_passes=size * share.ends,
        in_backward=size * share.block,
        in_block_reduction=reducing * share.block,
        in_reduction=reducing * share.ends,
    )
    if job.settings.offload == "none" or job.capabilities.host_memory:
        return state
    return replace(
        state, weights=0, gradients=0, optimizer=0, host=state.weights + state.gradients + state.optimizer
    )


def _zero(job: Job, share: Share) -> State:
    settings, size, ranks = job.settings, job.weight_size, job.mesh.data_parallel
    own = share.trainable / ranks
    bucket = size * min(job.reduce_bucket or settings.bucket_mb * 2**20 / _FP32, share.parameters)
    # The rank's gradients are flattened, and then widened to fp32.
    in_update = (size + (_FP32 if size < _FP32 else 0)) * own
    if settings.zero == 3:
        gathered = size * min(share.parameters, _DEEPSPEED_CHUNK + share.block + share.ends)
        state = State(
            weights=size * share.parameters / ranks,
            gradients=size * own,
            optimizer=(_MOMENTS + (_FP32 if size < _FP32 else 0)) * own,
            gradients_stay=True,
            gathered=gathered,
            in_gathering=min(gathered, bucket + size * share.block),
            in_passes=bucket,
            in_backward=size * share.block,
            in_reduction=bucket,
            in_update=in_update,
        )
    else:
        state = State(
            weights=size * share.parameters,
            gradients=size * (share.trainable if settings.zero == 1 else own),
            # These stages keep masters beside the weights even in fp32.
            optimizer=(_MOMENTS + _FP32) * own,
            in_backward=bucket,
            in_reduction=bucket if settings.zero == 1 else 2 * bucket,
            in_update=in_update,
        )
    if job.capabilities.host_memory:
        return state
    if settings.offloads_optimizer:
        kept = state.gradients if settings.zero == 1 else 0
        # The host holds the masters, the moments, and the gradients in both formats.
        host = (_FP32 + _MOMENTS + _FP32 + size) * own
        state = replace(state, gradients=kept, optimizer=0, in_update=0, host=host)
    if settings.offloads_parameters:
        state = replace(state, weights=0, host=state.host + state.weights)
    return state


def _optimizer_temporaries(job: Job, share: Share, updated: float) -> float:
    """What the optimizer's kernel needs in order to update this many parameters."""
    optimizer, kernel = job.settings.optimizer, optimizer_kernel(job.settings.optimizer_kernel)
    if kernel.library == "torch" and not (job.capabilities.fused_grad_scale or job.capabilities.host_memory):
        # A kernel that cannot skip a step by itself is given copies, a bucket at a time.
        return (_FP32 + _MOMENTS) * min(updated, max(UPDATE_BUCKET, share.largest_tensor))
    if kernel is not MULTI_TENSOR:
        return kernel.temporaries * updated
    bucket = _FP32 * min(updated, UPDATE_BUCKET + share.largest_tensor)
    if optimizer != "lamb":
        return bucket * {"adam": 2, "bert-adam": 3}.get(str(optimizer), 1)
    if "lamb_direction" in job.capabilities.fused_kernels:
        return 0
    # Shards keep every direction until their norms have been summed.
    return bucket + (_FP32 * updated if updated < share.trainable else bucket)
