"""Which modules --tile-linear may cut, and a linear layer computed a few outputs at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops


def is_plain_linear(module: nn.Module) -> bool:
    """A subclass with a forward of its own may do anything, and is left alone."""
    return type(module).forward in (nn.Linear.forward, ops.Linear.forward)


def is_position_wise(module: nn.Module) -> bool:
    """Whether it is known to treat each vector of its input on its own. Any module may say that it does."""
    if getattr(module, "position_wise", False) is True:
        return True
    kind = type(module)
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("MLP")):
        return False
    holders = [inner for inner in module.modules() if next(inner.parameters(recurse=False), None) is not None]
    # Transformers' Conv1D is a linear layer with a transposed weight.
    return len(holders) > 1 and all(
        is_plain_linear(inner) or type(inner).__name__ == "Conv1D" for inner in holders
    )


def linear_in_tiles(x: Tensor, weight: Tensor, bias: Tensor | None, tiles: int) -> Tensor:
    """Under autocast, one tile of the weight is cast at a time and no half-precision copy is kept."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype.itemsize <= 4:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _TiledLinear.apply(x, weight, bias, tiles)


class _TiledLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tiles: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tiles = tiles
        weights = weight.chunk(tiles)
        biases = [None] * len(weights) if bias is None else bias.chunk(tiles)
        return torch.cat([F.linear(x, *pair) for pair in zip(weights, biases, strict=True)], dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        rows, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        grad_x = torch.zeros_like(rows, dtype=weight.dtype) if wants_x else None
        grad_weight = torch.empty_like(weight) if wants_weight else None
        start = 0
        for tile in weight.chunk(ctx.tiles):
            outputs = slice(start, start + len(tile))
            if grad_x is not None:
                grad_x += grad[:, outputs] @ tile.to(grad.dtype)
            if grad_weight is not None:
                grad_weight[outputs] = grad[:, outputs].t() @ rows
            start = outputs.stop
        grad_bias = grad.sum(0, dtype=weight.dtype) if wants_bias else None
        return None if grad_x is None else grad_x.reshape(x.shape).to(x.dtype), grad_weight, grad_bias, None
