"""A whole transformer block as one operation, which saves a small model a fifth of its step."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.cpu.attention import LARGEST_HEAD
from accel.backends.cpu.library import address, checked_backward, keep_for_backward, run, takes
from accel.backends.cpu.matmul import FEWEST_ROWS
from accel.backends.sizes import LEAN_FROM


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
    lean = tokens * mlp >= LEAN_FROM
    form = _Form(tokens, width, mlp, heads, causal, norm_first, approximate == "tanh", lean, len(lengths))
    return _Block.apply(form, array("q", accumulate(lengths, initial=0)), eps, hidden, *weights)


class _Form(NamedTuple):
    """The first fields of the kernel's `Form`."""

    tokens: int
    width: int
    mlp: int
    heads: int
    causal: bool
    norm_first: bool
    by_tanh: bool
    lean: bool
    rows: int

    def floats_a_token(self) -> tuple[int, int]:
        """In the kernel's `kept`, and in the forward pass's `work`."""
        recomputed = (1 + self.norm_first) * self.width + self.mlp if self.lean else 0
        return 7 * self.width + 2 * self.mlp - recomputed, recomputed

    def filled(self, starts: array, tensors: list[Tensor | None]) -> array:
        addresses = [0 if tensor is None else address(tensor) for tensor in tensors]
        return array("q", [*self, starts.buffer_info()[0], *addresses])


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, starts: array, eps: float, *inputs: Tensor) -> Tensor:
        x, *weights = (tensor.contiguous() for tensor in inputs)
        kept, work = (
            x.new_empty(form.tokens, floats) if floats else None for floats in form.floats_a_token()
        )
        y, fields = torch.empty_like(x), form.filled(starts, [*weights, *[None] * len(weights)])
        run("block_forward", fields.buffer_info()[0], eps, kept, work, x, y)
        ctx.options = (form, starts, eps)
        return keep_for_backward(ctx, y, kept, *inputs)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, dy: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        kept, x, *weights = (tensor.contiguous() for tensor in saved)
        form, starts, eps = ctx.options
        gradients = [
            torch.empty_like(weight) if wanted else None
            for weight, wanted in zip(weights, ctx.needs_input_grad[4:], strict=True)
        ]
        dx, fields = torch.empty_like(x), form.filled(starts, [*weights, *gradients])
        work = x.new_empty(form.tokens, form.floats_a_token()[1] + form.width + max(form.mlp, 3 * form.width))
        run("block_backward", fields.buffer_info()[0], eps, kept, work, x, dy.contiguous(), dx)
        return None, None, None, dx, *gradients
