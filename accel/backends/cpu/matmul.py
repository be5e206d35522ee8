"""Linear layers and the steps of the chunked loss."""

from typing import Any

import torch
from torch import Tensor

from accel.backends.cpu.library import checked_backward, is_plain, keep_for_backward, run, takes

_IGNORED = -100
# Below this, as in generation, packing the weight costs more than the matmul saves.
FEWEST_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        not takes(x, weight, bias)
        or torch.is_autocast_enabled("cpu")
        or x.shape[-1:] != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
        or x.numel() < FEWEST_ROWS * x.shape[-1]
    ):
        return NotImplemented
    return _Linear.apply(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        ctx.shape, ctx.sizes = x.shape, (x.numel() // x.shape[-1], *weight.shape)
        y = x.new_empty((*x.shape[:-1], weight.shape[0]))
        run(
            "linear_forward",
            *ctx.sizes,
            x,
            weight.contiguous(),
            bias if bias is None else bias.contiguous(),
            y,
        )
        # A frozen layer needs no copy of its input.
        return keep_for_backward(ctx, y, x if ctx.needs_input_grad[1] else None, weight)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, dy: Tensor, x: Tensor | None, weight: Tensor) -> tuple[Tensor | None, ...]:
        shapes = (ctx.shape, ctx.sizes[1:], ctx.sizes[1:2])
        gradients = [
            dy.new_empty(shape) if wanted else None
            for shape, wanted in zip(shapes, ctx.needs_input_grad, strict=True)
        ]
        x = x if x is None else x.contiguous()
        run("linear_backward", *ctx.sizes, x, weight.contiguous(), dy.contiguous(), *gradients)
        return tuple(gradients)


def multiply_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> Tensor:
    if not takes(out, a, b) or not out.is_contiguous() or not a.dim() == b.dim() == 2:
        return NotImplemented
    (m, k), n = a.shape, b.shape[1]
    if out.shape != (m, n) or b.shape[0] != k:
        return NotImplemented
    run("multiply_into", m, n, k, a, *a.stride(), b, *b.stride(), out if accumulate else None, out)
    return out


def cross_entropy_rows(logits: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
    if not (takes(logits, scale) and logits.dim() == 2 and logits.is_contiguous()):
        return NotImplemented
    rows, vocabulary = logits.shape
    if not (is_plain(targets) and targets.dtype is torch.int64 and targets.shape == (rows,)):
        return NotImplemented
    # The portable form words the error for a target outside the vocabulary.
    if not set(targets[(targets < 0) | (targets >= vocabulary)].tolist()) <= {_IGNORED}:
        return NotImplemented
    losses = logits.new_empty(rows)
    run("cross_entropy_rows", rows, vocabulary, logits, targets.contiguous(), scale, losses)
    return losses
