"""The plain form of each fused operation: what every kernel is tested against."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer normalization over the last dimension.

    Args:
        x: The input, as [..., H].
        weight: The scale, as [H].
        bias: The shift, as [H].
        eps: What is added to the variance.

    Example:
        ```python
        hidden = ops.layer_norm(hidden, norm.weight, norm.bias, 1e-5)
        ```
    """
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Root-mean-square normalization over the last dimension, computed in fp32.

    Args:
        x: The input, as [..., H].
        weight: The scale, as [H].
        eps: What is added to the mean square.

    Example:
        ```python
        hidden = ops.rms_norm(hidden, norm.weight, 1e-6)
        ```
    """
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """The GELU activation.

    Args:
        x: The input.
        approximate: "none" for the exact function, or "tanh" for GPT-2's form.

    Example:
        ```python
        hidden = down(ops.gelu(up(hidden), "tanh"))
        ```
    """
    return F.gelu(x, approximate=approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The gated activation `silu(gate) * up`.

    Args:
        gate: The output of the gate projection.
        up: The output of the up projection, of the same shape.

    Example:
        ```python
        hidden = down(ops.swiglu(gate(hidden), up(hidden)))
        ```
    """
    return F.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: rotate the first R features of each head, pairing feature i with i + R/2.

    Args:
        x: Queries or keys, as [B, heads, S, D].
        cos: The cosines of the angles, as fp32 [B or 1, 1, S, R/2].
        sin: Their sines, in the same form.

    Example:
        ```python
        q, k = ops.rotary(q, cos, sin), ops.rotary(k, cos, sin)
        ```
    """
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The mean loss of `hidden` [N, H] through a head [V, H], over the `targets` [N] that are not IGNORED."""
    total = F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, reduction="sum")
    return total / (targets != IGNORED).sum().clamp(min=1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer's matmul, as `torch.nn.functional.linear` computes it.

    Args:
        x: The input, as [..., inputs].
        weight: The weight, as [outputs, inputs].
        bias: The bias, as [outputs], or None.

    Example:
        ```python
        hidden = ops.linear(hidden, layer.weight, layer.bias)
        ```
    """
    return F.linear(x, weight, bias)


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
    """GPT-2's block, or BERT's without `norm_first`, on rows of `lengths` tokens laid end to end in `hidden`.

    `weights` are the weight and bias of: attention's norm, qkv (head by head), out, the MLP's norm, up, down.
    """
    attention_norm, qkv, out, mlp_norm, up, down = zip(weights[::2], weights[1::2], strict=True)

    def attend(x: Tensor) -> Tensor:
        rows = F.linear(x, *qkv).unflatten(1, (heads, 3, -1)).permute(2, 1, 0, 3).split(list(lengths), 2)
        seen = torch.cat([F.scaled_dot_product_attention(q, k, v, is_causal=causal) for q, k, v in rows], 1)
        return F.linear(seen.transpose(0, 1).flatten(1), *out)

    def expand(x: Tensor) -> Tensor:
        return F.linear(gelu(F.linear(x, *up), approximate), *down)

    x = hidden.flatten(0, -2)
    for layer, norm in ((attend, attention_norm), (expand, mlp_norm)):
        x = x + layer(layer_norm(x, *norm, eps)) if norm_first else layer_norm(x + layer(x), *norm, eps)
    return x.view_as(hidden)


# The two steps of the chunked loss. They write in place and record no gradients.


def multiply_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> Tensor:
    """Write `a @ b` into `out`, or add it. `out` may be of a wider dtype than `a` and `b`."""
    if out.dtype != a.dtype:
        return out.add_(a @ b) if accumulate else out.copy_(a @ b)
    return out.addmm_(a, b) if accumulate else torch.mm(a, b, out=out)


def cross_entropy_rows(logits: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
    """Each row's fp32 loss, zero where its target is IGNORED. `logits` [N, V] is overwritten.

    Given a 0-d `scale`, `logits` becomes the gradient of `scale` times the sum of the losses.
    """
    kept = (targets != IGNORED)[:, None]
    index = targets[:, None] * kept
    wide = logits.float()
    wide.sub_(wide.amax(-1, keepdim=True))
    chosen = wide.gather(1, index)
    total = wide.exp_().sum(-1, keepdim=True)
    if scale is not None:
        share = scale * kept
        wide.mul_(share / total).scatter_(1, index, share * (chosen.exp() / total - 1))
        if wide is not logits:
            logits.copy_(wide)
    return (total.log() - chosen).masked_fill(~kept, 0)[:, 0]
