"""Has ZeRO 3 gather each block as one.

It takes fewer collectives, and a block that is recomputed in the backward pass releases nothing midway.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def gather_blocks_whole(library: Any, blocks: list[nn.Module]) -> None:
    for block in (block for block in blocks if next(block.children(), None) is not None):
        library.utils.set_z3_leaf_module(block, True)
        block.register_forward_pre_hook(_with_input_gradient, with_kwargs=True)


def _with_input_gradient(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """DeepSpeed knows that a block's backward pass is over from the gradient of a positional input."""
    if not torch.is_grad_enabled():
        return None
    if not args:
        bound = inspect.signature(block.forward).bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    first = args[0] if args else None
    if isinstance(first, Tensor) and first.is_floating_point() and not first.requires_grad:
        args = (first.detach().requires_grad_().clone(), *args[1:])
    return args, kwargs
