"""Norms, activations and rotary embeddings, each in one pass over its input."""

from typing import Any

import torch
from torch import Tensor

from accel.backends.cpu.library import checked_backward, keep_for_backward, run, takes


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if bias is None or not takes(x, weight, bias) or not (x.shape[-1:] == weight.shape == bias.shape != ()):
        return NotImplemented
    return _Norm.apply(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not takes(x, weight) or not (x.shape[-1:] == weight.shape != ()):
        return NotImplemented
    return _Norm.apply(x, weight, None, eps)


class _Norm(torch.autograd.Function):
    """Layer norm, or RMS norm where there is no bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        x = x.contiguous()
        ctx.options = (x.numel() // x.shape[-1], x.shape[-1], bias is not None, eps)
        y = torch.empty_like(x)
        run(
            "norm_forward",
            *ctx.options,
            x,
            weight.contiguous(),
            bias if bias is None else bias.contiguous(),
            y,
        )
        return keep_for_backward(ctx, y, x, weight)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
        _, width, centred, _ = ctx.options
        gradients = (x.new_empty(x.shape), x.new_empty(width), x.new_empty(width) if centred else None)
        run("norm_backward", *ctx.options, x.contiguous(), weight.contiguous(), dy.contiguous(), *gradients)
        return *gradients, None


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if not takes(x) or approximate not in ("none", "tanh"):
        return NotImplemented
    return _Gelu.apply(x, approximate == "tanh")


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, by_tanh: bool) -> Tensor:
        y = x.new_empty(x.shape)
        run("gelu", x.numel(), by_tanh, x.contiguous(), None, y)
        ctx.by_tanh = by_tanh
        return keep_for_backward(ctx, y, x)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, dy: Tensor, x: Tensor) -> tuple[Tensor, None]:
        dx = x.new_empty(x.shape)
        run("gelu", x.numel(), ctx.by_tanh, x.contiguous(), dy.contiguous(), dx)
        return dx, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if not takes(gate, up) or gate.shape != up.shape:
        return NotImplemented
    return _Swiglu.apply(gate, up)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = gate.new_empty(gate.shape)
        run("swiglu_forward", gate.numel(), gate.contiguous(), up.contiguous(), y)
        return keep_for_backward(ctx, y, gate, up)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        gradients = (dy.new_empty(dy.shape), dy.new_empty(dy.shape))
        run("swiglu_backward", dy.numel(), gate.contiguous(), up.contiguous(), dy.contiguous(), *gradients)
        return gradients


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not takes(x, cos, sin) or not x.dim() == cos.dim() == 4 or cos.requires_grad or sin.requires_grad:
        return NotImplemented
    batch, _, length, width = x.shape
    fits = cos.shape == sin.shape and cos.shape[:3] in ((1, 1, length), (batch, 1, length))
    if not fits or 2 * cos.shape[3] > width:
        return NotImplemented
    return _Rotary.apply(x, cos, sin)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return keep_for_backward(ctx, _turn(x, cos, sin, 1.0), cos, sin)

    @staticmethod
    @checked_backward
    def backward(ctx: Any, dy: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, None, None]:
        return _turn(dy, cos, sin, -1.0), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    x, y = with_adjacent_features(x), empty_heads(x)
    tables = (cos.contiguous(), sin.contiguous(), cos.shape[0], cos.shape[3])
    run("rotary", *x.shape, x, *x.stride()[:3], *tables, direction, y)
    return y


def with_adjacent_features(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def empty_heads(like: Tensor) -> Tensor:
    """[B, heads, S, D], laid out so that joining the heads of a token needs no copy."""
    _, heads, length, width = like.shape
    return like.new_empty_strided(like.shape, (length * heads * width, width, heads * width, 1))
