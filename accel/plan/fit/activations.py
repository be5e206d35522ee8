"""What one micro-batch keeps for its backward pass, and what it needs only for a moment."""

from dataclasses import dataclass

from accel.backends.capabilities import Capabilities
from accel.plan.settings import Settings
from accel.plan.shape import Architecture

# The most logits that the loss holds at once.
HOST_CHUNK = 2**25
DEVICE_CHUNK = 2**27
_MASKED_SHARE = 0.15
# Tokens times the MLP's width, from which a whole-block kernel recomputes its norms and activation.
LEAN_FROM = 2**21


@dataclass(frozen=True)
class Activations:
    """Bytes on one rank, for one micro-batch of full rows."""

    # One hidden tensor, as it passes between blocks.
    hidden: float = 0
    # Saved by one block, and by what follows the last.
    block: float = 0
    head: float = 0
    # Needed for a moment: by a block's backward pass, and by the loss.
    block_backward: float = 0
    loss: float = 0


def activations(
    model: Architecture, settings: Settings, capabilities: Capabilities, weight_size: int, frozen: bool
) -> Activations:
    tokens = (settings.micro_batch or 1) * model.seq_len
    # Products are in the run's precision. Under autocast the residual stream stays fp32, like the weights.
    product, residual = (4 if settings.precision == "fp32" else 2), weight_size
    # The host's kernels take fp32 only.
    fused = capabilities.fused_kernels if product == 4 or not capabilities.host_memory else frozenset()
    fused_norm = "rms_norm" in capabilities.fused_kernels and (residual == 4 or not capabilities.host_memory)

    hooked = (settings.engine, settings.zero) == ("deepspeed", 3) or settings.tensor_parallel > 1
    layer_by_layer = hooked or model.dropout or settings.tile_linear > 1 or settings.compile
    whole_block = "transformer_block" in fused and model.family in ("gpt2", "bert") and not layer_by_layer
    # A whole-block kernel keeps the same tensors whatever is trained.
    frozen &= not whole_block

    # Bytes for each token. A linear layer keeps its input only to find its weight's gradient.
    split, kept_input = settings.tensor_parallel, product * (not frozen)
    width, keys, inner = model.hidden, model.hidden * model.kv_heads // model.heads, model.mlp / split
    norm = residual * width
    if model.gated_mlp and not fused_norm:
        norm = (4 + residual * (not frozen)) * width
    # NeoX's two norms read one tensor. Under autocast, each layer that reads a norm casts its own copy.
    norms = norm * (1 if model.family == "neox" else 2)
    inputs = kept_input * width * (3 if model.gated_mlp and residual != product else 2)
    attention = (product * (width + 2 * keys) + kept_input * width) / split
    if model.family in ("neox", "internlm"):
        # Rotated queries and keys. In the plain form their layout also costs a copy of the output.
        attention += product * (width + keys + width * ("rotary" not in fused)) / split
    mlp = (product * ((2 if "swiglu" in fused else 3) if model.gated_mlp else 1) + kept_input) * inner
    backward = product * inner * ((2 if model.gated_mlp else 1) + frozen)
    if settings.tile_linear > 1:
        mlp, backward = 0, (mlp + backward) / settings.tile_linear + residual * width
    dropout = 0.0
    if model.dropout:
        dropout = 2 * width * (product if capabilities.host_memory else 1)
        # On the host, attention with dropout keeps its scores, their mask and the product.
        dropout += 3 * 4 * model.heads * model.seq_len / split * capabilities.host_memory

    is_bert = model.family == "bert"
    recomputed = 0.0
    if whole_block and tokens * model.mlp >= LEAN_FROM:
        recomputed = 4 * (inner + width * (1 if is_bert else 2))
    predicted = tokens * (_MASKED_SHARE if is_bert else 1) * model.vocabulary_head
    return Activations(
        hidden=tokens * residual * width,
        block=tokens * (norms + inputs + attention + mlp + dropout - recomputed),
        head=predicted * (norm + 2 * residual * width + 2 * product * width * is_bert),
        block_backward=tokens * (backward + residual * width + recomputed),
        loss=_loss(model, settings, capabilities, predicted, weight_size) if predicted else 0,
    )


def _loss(
    model: Architecture, settings: Settings, capabilities: Capabilities, rows: float, weight_size: int
) -> float:
    half, split = settings.precision != "fp32", settings.tensor_parallel
    table = model.vocab * model.hidden / split
    cast_weight = 2 * table * (half and weight_size == 4)
    if split > 1:
        # A split vocabulary has whole fp32 logits, and their backward pass holds four such tensors.
        return 4 * 4 * rows * model.vocab / split + cast_weight
    most = max(1, (HOST_CHUNK if capabilities.host_memory else DEVICE_CHUNK) // model.vocab)
    chunk = rows / -(-rows // most) * model.vocab
    return 2 * chunk + max(4 * chunk, 2 * table) + cast_weight if half else 4 * chunk
