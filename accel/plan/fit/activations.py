"""What one micro-batch keeps for its backward pass, and what it needs only for a moment."""

from dataclasses import dataclass

from accel.backends.capabilities import Capabilities
from accel.plan.settings import Settings
from accel.plan.shape import Architecture

# The most logits that the loss holds at once.
HOST_CHUNK = 2**25
DEVICE_CHUNK = 2**27
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Activations:
    """Bytes on one rank, for one micro-batch of full rows."""

    # One hidden tensor, as it passes between blocks.
    hidden: float
    # Saved by one block, and by the head.
    block: float
    head: float
    # Passing needs: of a block's backward pass, and of the loss.
    block_backward: float
    loss: float


def activations(
    model: Architecture, settings: Settings, capabilities: Capabilities, rows: int, weight_bytes: int
) -> Activations:
    fused, split = capabilities.fused_kernels, settings.tensor_parallel
    # Products are in the run's precision; under autocast the residual stream stays fp32.
    product, residual = (4 if settings.precision == "fp32" else 2), weight_bytes
    width, keys = model.hidden, model.hidden * model.kv_heads // model.heads
    tokens = rows * model.seq_len

    norm = residual * width + product * width
    if model.gated_mlp and "rms_norm" not in fused:
        norm += 4 * width
    attention = product * (2 * width + 2 * keys) / split
    if model.family in ("neox", "internlm"):
        attention += product * (width + keys) / split
    mlp_tensors = (3 if "swiglu" in fused else 4) if model.gated_mlp else 2
    block = 2 * norm + attention + mlp_tensors * product * model.mlp / split
    if model.family == "neox":
        block -= residual * width
    if model.dropout:
        block += 2 * width * (product if capabilities.host_memory else 1)
        if capabilities.host_memory:
            block += 3 * 4 * model.heads * model.seq_len / split

    predicted = tokens * (_MASKED_SHARE if model.family == "bert" else 1) * model.vocabulary_head
    if split > 1:
        loss = predicted * model.vocab / split * 3 * 4
    else:
        most = HOST_CHUNK if capabilities.host_memory else DEVICE_CHUNK
        chunks = max(1, -(-predicted // max(1, most // model.vocab)))
        loss = predicted / chunks * model.vocab * (product + 4 * (product < 4))
    return Activations(
        hidden=tokens * residual * width,
        block=tokens * block,
        head=predicted * 3 * residual * width,
        block_backward=tokens * product * (model.mlp / split * (2 if model.gated_mlp else 1) + width),
        loss=loss,
    )
