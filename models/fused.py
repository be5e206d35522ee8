"""Handing a whole GPT-2 or BERT block to a backend that has a kernel for it."""

from typing import Any

import torch
from torch import Tensor, nn

from accel import ops
from accel.models.context import Context
from accel.models.layers import MLP, Attention, Block, LayerNorm
from accel.ops.dispatch import kernel_for
from accel.parallel.calls import runs_only_forward

_KINDS = (Attention, MLP, LayerNorm, ops.Linear, ops.Linear, LayerNorm, ops.Linear, ops.Linear)


def fused_block(block: Block, hidden: Tensor, context: Context, *, norm_first: bool) -> Tensor | None:
    """The block's output, or None where it must run layer by layer."""
    if torch.compiler.is_compiling() or context.lengths is None:
        return None
    kernel = kernel_for("transformer_block", hidden)
    attention, mlp = block.attention, block.mlp
    if kernel is None or type(attention) is not Attention or type(mlp) is not MLP:
        return None
    layers: list[Any] = [block.attention_norm, attention.qkv, attention.out, block.mlp_norm, mlp.up, mlp.down]
    if not _may_skip_calls([attention, mlp, *layers]) or context.rotary or layers[0].eps != layers[3].eps:
        return None
    if (block.training and block.dropout) or (attention.training and attention.dropout):
        return None
    weights = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    if attention.queries_per_key != 1 or any(tensor is None for tensor in weights):
        return None
    out = kernel(
        hidden,
        weights,
        context.lengths,
        heads=hidden.shape[-1] // attention.head_size,
        causal=context.mask.is_causal,
        norm_first=norm_first,
        eps=layers[0].eps,
        approximate=mlp.approximate,
    )
    return None if out is NotImplemented else out


def _may_skip_calls(modules: list[nn.Module]) -> bool:
    """Sharding engines, memory savers and users work through hooks, other forwards and other modules."""
    return all(
        type(module) is kind and runs_only_forward(module)
        for module, kind in zip(modules, _KINDS, strict=True)
    )
