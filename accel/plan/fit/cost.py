"""A rough time for a step, by which layouts are ranked."""

import math

from accel.plan.fit.job import Job
from accel.plan.fit.share import Share
from accel.plan.fit.traffic import samples_on_rank, traffic
from accel.plan.layout import pipeline_rounds

# Arithmetic operations that take as long as moving one byte: about 150 TFLOP/s against 150, 15 and 10 GB/s.
_INSIDE_NODE, _BETWEEN_NODES, _TO_HOST = 1_000, 10_000, 15_000
# The same for updating one parameter on the host, which a node's ranks share: about 10⁹ a second.
_HOST_UPDATE = 150_000
# A pass over fewer tokens than this leaves a device about half idle.
_BUSY_TOKENS = 512
# A model without an architecture is ranked as if it were a usual transformer, whose blocks have 12 × width²
# parameters, on samples of this length.
_USUAL_SEQ_LEN = 1024


def cost(job: Job) -> float:
    """The time of a step on the busiest device, in arithmetic operations, with no overlap."""
    return max(_of_stage(job, share) for share in job.shares)


def _of_stage(job: Job, share: Share) -> float:
    settings, mesh, model, passes = job.settings, job.mesh, job.shape.architecture, job.micro_batches
    seq_len = model.seq_len if model else _USUAL_SEQ_LEN
    width = model.hidden if model else math.sqrt(share.block * mesh.tensor / 12)
    tokens = samples_on_rank(job) * seq_len + passes * _BUSY_TOKENS
    work = (8 if settings.checkpoint_activations else 6) * share.parameters * tokens
    sent = traffic(job, share, seq_len * width)

    def link(neighbouring_ranks: int) -> int:
        return _BETWEEN_NODES if job.machine.local_size % neighbouring_ranks else _INSIDE_NODE

    in_passes = work + sent.tensor * _INSIDE_NODE + sent.shards * link(mesh.shards * mesh.tensor)
    # A pipeline idles while it fills and drains.
    slots = max(passes, mesh.pipeline) + pipeline_rounds(passes, mesh.pipeline) * (mesh.pipeline - 1)
    on_host = sent.host * _TO_HOST
    if settings.offloads_optimizer:
        owners = mesh.shards if job.on_fsdp else mesh.data_parallel
        on_host += share.trainable / owners * job.machine.local_size * _HOST_UPDATE
    return (
        in_passes * slots / passes
        + sent.replicas * link(mesh.data_parallel * mesh.tensor)
        + sent.pipeline * link(job.machine.world_size)
        + on_host
    )
