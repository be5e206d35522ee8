"""What one micro-batch keeps for its backward pass, and what it needs only for a moment."""

import math
from dataclasses import dataclass

from accel.backends.sizes import DEVICE_CHUNK, HOST_CHUNK, LEAN_FROM, SPLIT_CHUNK
from accel.plan.fit.job import Job
from accel.plan.shape import MASKED_SHARE, Architecture


@dataclass(frozen=True)
class Activations:
    """Bytes on one rank, for one micro-batch of full-length samples."""

    # One hidden tensor, as it passes between blocks.
    hidden: float = 0
    # Saved by one block, and by what follows the last.
    block: float = 0
    head: float = 0
    # Needed for a moment: by a block's backward pass, and by the loss.
    block_backward: float = 0
    loss: float = 0


def activations(job: Job, frozen: bool) -> Activations:
    """Nothing for a model without an architecture. `frozen` says that the matrices are not trained."""
    model = job.shape.architecture
    if model is None:
        return Activations()
    tokens = (job.settings.micro_batch or 1) * model.seq_len
    token = _Token(job, model, frozen)
    saved_by_mlp, mlp_backward = token.mlp()
    recomputed = token.recomputed() if tokens * model.mlp >= LEAN_FROM else 0
    saved = token.norms_and_inputs() + token.attention() + saved_by_mlp + token.dropout() - recomputed
    predicted = tokens * (MASKED_SHARE if model.bidirectional else 1) if model.vocabulary_head else 0
    return Activations(
        hidden=tokens * token.residual,
        block=tokens * saved,
        head=predicted * token.head(),
        block_backward=tokens * (mlp_backward + token.residual + recomputed),
        loss=_loss(job, model, predicted, frozen) if predicted else 0,
    )


class _Token:
    """Bytes that each part of a block saves for one token."""

    def __init__(self, job: Job, model: Architecture, frozen: bool) -> None:
        settings = job.settings
        self._job, self._model = job, model
        # Matmuls are in the run's precision. Under autocast the residual stream stays fp32, like the weights.
        self._size = job.compute_size
        self.residual = job.weight_size * model.hidden
        # On a device, autocast runs norms in fp32 even where the weights are half.
        self._norm_size = job.weight_size if job.capabilities.host_memory else 4
        self._inner = model.mlp / job.mesh.tensor
        hooked = (job.on_zero and settings.zero == 3) or job.mesh.tensor > 1
        layer_by_layer = hooked or model.dropout or settings.tile_linear > 1 or settings.compile
        self._whole_block = model.block_kernel and self._has("transformer_block") and not layer_by_layer
        # A whole-block kernel keeps the same tensors whatever is trained.
        self._frozen = frozen and not self._whole_block
        # A linear layer keeps its input only to find its weight's gradient.
        self._input_size = 0 if self._frozen else self._size

    def _has(self, kernel: str, size: int | None = None) -> bool:
        """Whether the backend's kernel runs on numbers of this size. The host's take fp32 only."""
        settings, capabilities = self._job.settings, self._job.capabilities
        in_use = settings.kernels and (self._model.own_layers or settings.fuse)
        takes_size = (size or self._size) == 4 or not capabilities.host_memory
        return bool(in_use) and takes_size and kernel in capabilities.fused_kernels

    def _norm(self) -> float:
        if self._model.gated_mlp and not self._has("rms_norm", self._job.weight_size):
            # The plain form keeps its input in fp32, and its result for the weight's gradient.
            return 4 * self._model.hidden + (0 if self._frozen else self.residual)
        return self._norm_size * self._model.hidden

    def norms_and_inputs(self) -> float:
        model = self._model
        # Each layer that reads a norm's fp32 result casts its own copy, unless tensor parallelism shares one.
        casts_twice = model.gated_mlp and self._norm_size != self._size and self._job.mesh.tensor == 1
        inputs = (3 if casts_twice else 2) * self._input_size * model.hidden
        one_input = model.parallel_residual and self._norm_size == self._job.weight_size
        return (1 if one_input else 2) * self._norm() + inputs

    def attention(self) -> float:
        model = self._model
        head_size = model.head_size or model.hidden // model.heads
        queries, keys = model.heads * head_size, model.kv_heads * head_size
        on_host = self._job.capabilities.host_memory
        # Queries, keys and values; and the result, which attention keeps even where the next layer does not.
        saved = self._size * (2 * queries + 2 * keys)
        if keys < queries and self._size == 4 and not on_host:
            # Devices have no fp32 kernel for grouped queries, so the keys and values are repeated.
            saved = self._size * 4 * queries
        elif model.rotary:
            saved += self._size * (queries + keys)
        if model.rotary and on_host and not self._has("rotary"):
            # The plain form's layout also costs a copy of the result.
            saved += self._input_size * queries
        return saved / self._job.mesh.tensor

    def mlp(self) -> tuple[float, float]:
        """What is saved, and what the backward pass needs besides."""
        kept, gradients = ((2 if self._has("swiglu") else 3), 2) if self._model.gated_mlp else (1, 1)
        saved = (self._size * kept + self._input_size) * self._inner
        backward = self._size * (gradients + 1 if self._frozen else gradients) * self._inner
        tiles = self._job.settings.tile_linear
        return (saved, backward) if tiles == 1 else (0, (saved + backward) / tiles + self.residual)

    def dropout(self) -> float:
        model = self._model
        if not model.dropout:
            return 0
        if not self._job.capabilities.host_memory:
            return 2 * model.hidden
        # On the host a mask is not one byte, and attention keeps its scores, their mask and their product.
        return 2 * model.hidden * self._size + 3 * 4 * model.heads * model.seq_len / self._job.mesh.tensor

    def recomputed(self) -> float:
        """What a whole-block kernel recomputes in place of saving it, once the micro-batch is large."""
        norms = 1 if self._model.bidirectional else 2
        return 4 * (self._inner + norms * self._model.hidden) if self._whole_block else 0

    def head(self) -> float:
        dense = 2 * self._size * self._model.hidden if self._model.bidirectional else 0
        return self._norm() + 2 * self.residual + dense


def _loss(job: Job, model: Architecture, tokens: float, frozen: bool) -> float:
    half, tensor = job.compute_size == 2, job.mesh.tensor
    table = model.vocab * model.hidden / tensor
    cast_weight = 2 * table if half and job.weight_size == 4 else 0
    if tensor > 1:
        # A rank's fp32 logits, and three more such tensors in their backward pass.
        return 4 * 4 * min(tokens * model.vocab / tensor, SPLIT_CHUNK) + cast_weight
    most = max(1, (HOST_CHUNK if job.capabilities.host_memory else DEVICE_CHUNK) // model.vocab)
    chunk = tokens / math.ceil(tokens / most) * model.vocab
    # The head's gradient is found with the loss, and summed over the chunks in fp32.
    gradient = 0 if frozen else 4 * table
    return gradient + (2 * chunk + max(4 * chunk, 2 * table) + cast_weight if half else 4 * chunk)
