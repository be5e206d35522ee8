"""The moments of a step at which a rank's memory may peak, and what it holds at each."""

from collections.abc import Iterator
from typing import NamedTuple

from accel.plan.fit.activations import activations
from accel.plan.fit.job import Job
from accel.plan.fit.share import Share
from accel.plan.fit.state import State
from accel.plan.layout import pipeline_rounds


class Moment(NamedTuple):
    """Bytes, beside the weights and the optimizer state, which are always there."""

    gradients: float
    activations: float
    temporaries: float


class Step:
    """The last micro-batch of a step on one rank, and the update after it."""

    def __init__(self, job: Job, share: Share, state: State) -> None:
        settings, shape, model = job.settings, job.shape, job.shape.architecture
        self._job, self._share, self._state = job, share, state
        trains = shape.trainable > shape.parameters / 2
        self._sizes = sizes = activations(job, frozen=not trains)
        # Bytes of a gradient as the backward pass makes it, for each parameter.
        self._gradient_size = job.weight_size if trains else 0
        self._has_head = bool(model and model.vocabulary_head and share.last)
        self._tied = bool(model and model.tied and share.first and share.last)

        # Autocast keeps a half copy of each weight that a block has used.
        casts = model and job.weight_size > job.compute_size and settings.tile_linear == 1
        block = sizes.block + (job.compute_size * share.block if casts else 0)
        self._kept_by_block = sizes.hidden if settings.checkpoint_activations else block
        self.on_host = 0.0
        if settings.offload_activations and not job.capabilities.host_memory:
            self.on_host, self._kept_by_block = share.depth * share.blocks * self._kept_by_block, 0
        # What a block recomputes, or fetches from the host, for its backward pass.
        self._restored = block if settings.checkpoint_activations or self.on_host else 0
        self._kept = share.depth * share.blocks * self._kept_by_block
        # Gradients of earlier micro-batches, which this one adds to.
        has_earlier = state.gradients_stay or job.micro_batches > 1
        self._earlier = state.gradients if has_earlier else 0
        self._links = sizes.hidden * _pipeline_buffers(job, share)

    def moments(self) -> Iterator[Moment]:
        job, share, state = self._job, self._share, self._state
        # In a pipeline the first backward pass finds the most activations, and later ones find gradients.
        if job.micro_batches > share.depth or state.gradients_stay:
            yield from self._passes(self._earlier, self._kept)
        else:
            yield from self._passes(0, self._kept)
            if job.micro_batches > 1:
                yield from self._passes(self._earlier, self._kept * (job.micro_batches - 1) / share.depth)
        yield Moment(state.gradients, 0, self._links + state.in_update)

    def _passes(self, earlier: float, kept: float) -> Iterator[Moment]:
        share, state = self._share, self._state
        yield self._at_loss(earlier, kept)
        blocks = max(1, share.blocks)
        # Memory changes evenly from block to block, except at the two ends.
        for done in {0, min(1, blocks - 1), max(0, blocks - 2), blocks - 1}:
            yield from self._in_block(earlier, kept - done * self._kept_by_block, done, blocks)
        others = kept - share.blocks * self._kept_by_block
        yield Moment(state.gradients, others, self._links + self._at_embedding(earlier))

    def _at_loss(self, earlier: float, kept: float) -> Moment:
        state, sizes = self._state, self._sizes
        held = self._links + state.in_passes + state.gathered + state.prefetched
        if not self._share.last:
            return Moment(earlier, kept, held + state.in_gathering)
        return Moment(earlier, kept + sizes.head, held + max(sizes.loss, state.in_gathering))

    def _in_block(self, earlier: float, kept: float, done: int, blocks: int) -> Iterator[Moment]:
        """A block's backward pass after `done` others: at its start, at its end, and as it is reduced."""
        share, state = self._share, self._state
        gradients = earlier or state.gradients * done * share.block / max(1, share.parameters)
        held = self._links + state.in_passes + state.gathered * (blocks - done) / blocks
        held += state.prefetched if done < blocks - 1 else 0
        # Under fsdp, and for a tied matrix, the head's gradient waits for the end of the backward pass.
        if self._has_head and (self._job.on_fsdp or self._tied or not earlier):
            held += self._gradient_size * share.table
        computing = held + state.in_backward + (state.last_reduced if done else 0)
        new = self._gradient_size * share.block
        # The largest matrix is about a third of a block.
        yield Moment(gradients, kept, computing + self._restored + self._sizes.block_backward + new / 3)
        kept -= self._kept_by_block
        adds_at_once = earlier and not self._job.on_fsdp
        yield Moment(gradients, kept, computing + (new / 3 if adds_at_once else new) + 2 * self._sizes.hidden)
        yield Moment(gradients, kept, held + state.in_block_reduction + self._sizes.hidden)

    def _at_embedding(self, earlier: float) -> float:
        """Temporaries at the end of the backward pass, beside the finished gradients."""
        job, share, state = self._job, self._share, self._state
        tables = 0
        if share.first:
            # A split table's gradient is made whole, and then cut.
            tables = job.mesh.tensor if job.mesh.tensor > 1 else 0
            if self._tied:
                # The head's gradient joins the embedding's. On a device their sum is a third tensor.
                tables += 1 if job.capabilities.host_memory or job.mesh.tensor > 1 else 2
        embedding = self._gradient_size * share.table * tables
        if not job.on_fsdp:
            embedding += self._gradient_size * share.table if earlier and share.first else 0
            return state.in_passes + max(embedding, state.in_reduction)
        # The ends' shards of the gradients do not exist yet in the first micro-batch.
        absent = 0 if earlier else state.gradients * share.ends / max(1, share.parameters)
        whole = state.in_passes + state.last_reduced + self._gradient_size * share.ends + embedding
        return max(whole, state.in_reduction) - absent


def _pipeline_buffers(job: Job, share: Share) -> int:
    """Hidden tensors: one from each neighbour for every micro-batch of a round, and those just sent."""
    passes = max(job.micro_batches, job.mesh.pipeline)
    in_round = -(-passes // pipeline_rounds(passes, job.mesh.pipeline))
    return share.neighbours * in_round + (0 if share.last else share.depth + 1)
