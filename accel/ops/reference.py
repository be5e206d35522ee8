"""The plain form of each fused operation: what every kernel is tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    return F.gelu(x, approximate=approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first R features of `x` [B, heads, S, D], pairing feature i with i + R/2.

    `cos` and `sin` are fp32 [B or 1, 1, S, R/2].
    """
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The mean loss of `hidden` [N, H] through a head [V, H], over the `targets` [N] that are not IGNORED."""
    total = F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, reduction="sum")
    return total / (targets != IGNORED).sum().clamp(min=1)
