"""Computing an MLP a few tokens at a time, and a linear layer a few outputs at a time."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops
from accel.ops.split_loss import is_distributed
from accel.parallel.calls import Call, extend_class
from accel.parallel.recompute import Recomputation


def tile_layers(
    model: nn.Module, position_wise: Collection[str], tiles: int, recomputation: Recomputation
) -> None:
    covered: set[nn.Module] = set()
    for path, module in model.named_modules():
        if module in covered:
            continue
        if path in position_wise:
            recomputation.wrap(module, _in_token_tiles, tiles, recomputation)
            covered.update(module.modules())
        # A subclass with a forward of its own may do anything, and is left alone.
        elif type(module).forward in (nn.Linear.forward, ops.Linear.forward, _InOutputTiles.forward):
            # Tensor parallelism has already cut a distributed weight.
            if not is_distributed(module.weight):
                extend_class(module, _InOutputTiles)
                vars(module)["tiles"] = tiles
            covered.add(module)
    if not covered:
        warnings.warn(f"tile_linear has no effect: {type(model).__name__} has no linear layer.", stacklevel=2)


def _in_token_tiles(
    module: nn.Module, call: Call, tiles: int, recomputation: Recomputation, /, *args: Any, **kwargs: Any
) -> Any:
    """An MLP's wide middle exists for one tile of tokens at a time, in the backward pass too."""
    if kwargs or len(args) != 1 or args[0].dim() < 2:
        return call(*args, **kwargs)
    # Always `tiles` calls, empty ones included, because sharded ranks must make equally many.
    parts = args[0].flatten(0, -2).tensor_split(tiles)
    output = torch.cat([recomputation.run(module, call, part) for part in parts])
    return output.view(*args[0].shape[:-1], output.shape[-1])


class _InOutputTiles(nn.Module):
    """For a linear layer. Under autocast, one tile of the weight is cast at a time, and no copy is kept."""

    weight: Tensor
    bias: Tensor | None
    tiles: int

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type) and input.dtype.itemsize <= 4:
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return _TiledLinear.apply(input, self.weight, self.bias, self.tiles)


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
