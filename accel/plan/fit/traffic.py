"""What a step sends along each axis of the mesh, and to the host."""

import math
from dataclasses import dataclass

from accel.plan.fit.job import Job
from accel.plan.fit.share import Share

# A block's attention and its MLP each sum their results once in each pass: 8 bytes an element in bf16.
_ALL_REDUCES_IN_PASS = 2


@dataclass(frozen=True)
class Traffic:
    """Bytes that one device sends in a step, with ring collectives."""

    pipeline: float
    replicas: float
    shards: float
    tensor: float
    host: float

    @property
    def between_devices(self) -> float:
        return self.pipeline + self.replicas + self.shards + self.tensor


def samples_on_rank(job: Job) -> int:
    """In a step. Where a script decides the batch, a micro-batch for each device is assumed."""
    settings = job.settings
    batch = settings.batch or (settings.micro_batch or 1) * job.machine.world_size
    return math.ceil(batch / job.mesh.data_parallel)


def traffic(job: Job, share: Share, hidden: float) -> Traffic:
    """`hidden` is the number of elements in one sample's hidden states."""
    settings, mesh, passes = job.settings, job.mesh, job.micro_batches
    weights = job.weight_size * share.parameters
    gradients = (4 if job.on_fsdp else job.weight_size) * share.trainable
    if job.engine.partitions and not job.on_fsdp:
        gradients = job.compute_size * share.trainable
    # Weights are gathered for the forward pass and again for the backward pass, and gradients scattered.
    resharded = passes * (2 * weights + gradients)
    if job.on_fsdp:
        # If a pass may leave a block unused, the replicas cannot wait for the last micro-batch.
        may_skip = settings.find_unused_parameters and not job.shape.static_graph
        among_replicas = (passes if may_skip else 1) * 2 * gradients / mesh.shards
    elif settings.zero == 3:
        among_replicas = resharded
    else:
        # An all-reduce is a reduce-scatter and an all-gather. ZeRO 2 scatters after every micro-batch.
        among_replicas = (passes + 1 if settings.zero == 2 else 2) * gradients

    owners = mesh.shards if job.on_fsdp else mesh.data_parallel
    host = (passes + 1) * gradients / owners if settings.offloads_optimizer else 0
    host += 2 * passes * weights / owners if settings.offloads_parameters else 0

    states = samples_on_rank(job) * hidden
    return Traffic(
        pipeline=share.neighbours * job.weight_size * states + 4 * share.tied / mesh.shards,
        replicas=_ring(mesh.replicas) * among_replicas,
        shards=_ring(mesh.shards) * resharded,
        tensor=_ring(mesh.tensor) * job.compute_size * _among_tensor_ranks(job, share, states),
        host=host,
    )


def _among_tensor_ranks(job: Job, share: Share, states: float) -> float:
    """Elements, counting each all-reduce twice: as a reduce-scatter and as an all-gather."""
    model = job.shape.architecture
    passes = 3 if job.settings.checkpoint_activations else 2
    elements = 2 * _ALL_REDUCES_IN_PASS * passes * share.blocks * states
    if model and share.last and model.vocabulary_head and not model.own_layers:
        elements += states / model.hidden * model.vocab
    return elements


def _ring(ranks: int) -> float:
    """The share of a tensor that each rank sends in an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks
