"""A vocabulary head and its cross-entropy, a few rows at a time, so that the full logits never exist."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from accel.backends import accelerator_for
from accel.backends.sizes import DEVICE_CHUNK, HOST_CHUNK
from accel.errors import ModelError
from accel.ops import reference
from accel.ops.dispatch import dispatched

_multiply_into = dispatched(reference.multiply_into)
_cross_entropy_rows = dispatched(reference.cross_entropy_rows)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The mean cross-entropy of a vocabulary head, computed in chunks so that the full logits never exist.

    Args:
        hidden: The hidden states, as [N, H].
        weight: The head's weight, as [V, H].
        bias: The head's bias, as [V], or None.
        targets: Token ids as int64 [N]. Those equal to `IGNORED` do not count.

    Example:
        ```python
        loss = ops.linear_cross_entropy(hidden.flatten(0, 1), head.weight, None, labels.flatten())
        ```
    """
    if torch.compiler.is_compiling():
        # Tracing would unroll the chunks and keep all of them for the backward pass.
        return torch.compiler.disable(linear_cross_entropy)(hidden, weight, bias, targets)
    if hidden.dim() != 2 or targets.shape != hidden.shape[:1] or targets.dtype != torch.int64:
        raise ModelError(
            f"The head's loss takes hidden states [N, H] and int64 targets [N], not {list(hidden.shape)} "
            f"and {targets.dtype} {list(targets.shape)}. Flatten the batch and length of both."
        )
    # fp64 is for checking gradients.
    if hidden.is_meta or hidden.dtype == torch.float64:
        return reference.linear_cross_entropy(hidden, weight, bias, targets)
    device_type = hidden.device.type
    dtype = torch.get_autocast_dtype(device_type) if _autocasting(hidden) else weight.dtype
    # In fp16 the gradients would underflow without the loss scale, which arrives with the backward pass.
    early = torch.is_grad_enabled() and dtype != torch.float16
    return _ChunkedLoss.apply(hidden, weight, bias, targets, dtype, early)


def _autocasting(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)


class _ChunkedLoss(torch.autograd.Function):
    """With `early`, gradients are found while each chunk's logits are at hand, saving a second matmul."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        early: bool,
    ) -> Tensor:
        count = (targets != reference.IGNORED).sum().clamp(min=1).float()
        wanted = ctx.needs_input_grad[:3] if early else (False,) * 3
        total, gradients = _sweep(hidden, weight, bias, targets, dtype, wanted, count.reciprocal())
        ctx.save_for_backward(hidden, weight, bias, targets, count)
        ctx.dtype, ctx.gradients = dtype, gradients if early else None
        return total / count

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ModelError(
                "The chunked loss has no second derivative. For create_graph=True, take the model's logits "
                "and compute the loss from them."
            )
        # Handed over, so that autograd keeps them without a copy. A second backward pass recomputes.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            hidden, weight, bias, targets, count = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            gradients = _sweep(hidden, weight, bias, targets, ctx.dtype, wanted, outer / count)[1]
        # Only on the host can the factor be read without waiting.
        elif not (outer.is_cpu and outer == 1):
            gradients = [None if gradient is None else gradient.mul_(outer) for gradient in gradients]
        return *gradients, None, None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    scale: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss, and the `wanted` gradients of `scale` times it. Matmuls run in `dtype`."""
    on_host = accelerator_for(hidden.device).capabilities.host_memory
    # On a device a chunk grows with the weight, whose gradient each chunk must pass over.
    most = HOST_CHUNK if on_host else min(max(HOST_CHUNK, weight.numel()), DEVICE_CHUNK)
    size = _rows_in_chunk(len(hidden), len(weight), most)
    # Sums over chunks are kept in fp32; autograd casts each gradient to its input's dtype.
    d_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
    d_weight = weight.new_empty(weight.shape, dtype=torch.float32) if wanted[1] else None
    d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    losses = []
    with torch.autocast(hidden.device.type, enabled=False) if _autocasting(hidden) else nullcontext():
        # No rows still make one chunk, which gives zero gradients.
        for start in range(0, max(len(hidden), 1), size):
            span = slice(start, start + size)
            rows = hidden[span]
            logits = buffer[: len(rows)]
            if bias is not None:
                logits.copy_(bias)
            _multiply_into(logits, rows, weight.t(), bias is not None)
            losses.append(_cross_entropy_rows(logits, targets[span], scale if any(wanted) else None))
            if d_hidden is not None:
                _multiply_into(d_hidden[span], logits, weight, False)
            if d_weight is not None:
                _multiply_into(d_weight, logits.t(), rows, start > 0)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
        return torch.cat(losses).sum(), [d_hidden, d_weight, d_bias]


def _rows_in_chunk(rows: int, vocabulary: int, logits: int) -> int:
    """Equal chunks of at most `logits` values, since a short last one would waste a pass over the weight."""
    chunks = -(-rows // max(logits // vocabulary, 1))
    return -(-rows // chunks) if rows else 1
