"""A whole transformer block as one operation, which saves a small model a fifth of its step."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from accel.backends.cpu.attention import LARGEST_HEAD
from accel.backends.cpu.library import address, first_order, run, takes
from accel.backends.cpu.products import FEWEST_ROWS


def transformer_block(
    hidden: Tensor,
    weights: Sequence[Tensor],
    lengths: Sequence[int],
    *,
    heads: int,
    causal: bool,
    norm_first: bool,
    eps: float,
    approximate: str,
) -> Tensor:
    if not takes(hidden, *weights) or torch.is_autocast_enabled("cpu") or approximate not in ("none", "tanh"):
        return NotImplemented
    width, mlp, tokens = hidden.shape[-1], weights[9].numel(), sum(lengths)
    norm = [(width,), (width,)]
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    shapes = [*norm, *attention, *norm, (mlp, width), (mlp,), (width, mlp), (width,)]
    if [weight.shape for weight in weights] != shapes or hidden.numel() != tokens * width or width % heads:
        return NotImplemented
    if tokens < FEWEST_ROWS or min(lengths) < 0 or max(lengths) * width > LARGEST_HEAD * heads:
        return NotImplemented
    sizes = (tokens, width, mlp, heads, causal, norm_first, approximate == "tanh", len(lengths))
    return _Block.apply(sizes, array("q", accumulate(lengths, initial=0)), eps, hidden, *weights)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], starts: array, eps: float, *inputs: Tensor) -> Tensor:
        tokens, width, mlp = sizes[:3]
        x, *weights = (tensor.contiguous() for tensor in inputs)
        kept, y = x.new_empty(tokens, 7 * width + 2 * mlp), torch.empty_like(x)
        form = _form(sizes, starts, [*weights, *[None] * len(weights)])
        run("block_forward", form.buffer_info()[0], eps, x, kept, y)
        ctx.save_for_backward(kept, *inputs)
        ctx.options = (sizes, starts, eps)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, x, *weights = (tensor.contiguous() for tensor in ctx.saved_tensors)
        sizes, starts, eps = ctx.options
        tokens, width, mlp = sizes[:3]
        gradients = [
            torch.empty_like(weight) if wanted else None
            for weight, wanted in zip(weights, ctx.needs_input_grad[4:], strict=True)
        ]
        dx, work = torch.empty_like(x), x.new_empty(tokens, width + max(mlp, 3 * width))
        form = _form(sizes, starts, [*weights, *gradients])
        run("block_backward", form.buffer_info()[0], eps, x, kept, dy.contiguous(), work, dx)
        return None, None, None, dx, *gradients


def _form(sizes: tuple[int, ...], starts: array, tensors: list[Tensor | None]) -> array:
    """The kernel's `Form`."""
    addresses = [0 if tensor is None else address(tensor) for tensor in tensors]
    return array("q", [*sizes, starts.buffer_info()[0], *addresses])
