"""The parts that the four families share. Their first values come from `ModelBuilder.weight`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops
from accel.backends import accelerator_for
from accel.models.config import ModelConfig
from accel.models.context import Context


class LayerNorm(nn.LayerNorm):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.hidden, config.norm_eps)

    def forward(self, hidden: Tensor) -> Tensor:
        return ops.layer_norm(hidden, self.weight, self.bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden))
        self.eps = config.norm_eps

    def forward(self, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self.weight, self.eps)


def table(entries: int, width: int) -> nn.Embedding:
    """Left uninitialised: drawing normal values on the meta device imports torch's compiler, for seconds."""
    return nn.Embedding.from_pretrained(torch.empty(entries, width), freeze=False)


def dropout(hidden: Tensor, rate: float, training: bool) -> Tensor:
    return F.dropout(hidden, rate) if rate and training else hidden


class SoftPrompt(nn.Module):
    """Trainable vectors put before each row's embedded tokens."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.empty(config.soft_prompt, config.hidden))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.vectors.to(hidden.dtype).expand(len(hidden), -1, -1), hidden], dim=1)


class Embedding(nn.Module):
    """Tokens, plus learned positions where there are no rotary ones; BERT adds token types and a norm."""

    def __init__(self, config: ModelConfig, *, types_and_norm: bool = False) -> None:
        super().__init__()
        self.tokens = table(config.vocab_size, config.hidden)
        self.positions = None if config.rotary_share else table(config.max_positions, config.hidden)
        self.types = table(config.token_types, config.hidden) if types_and_norm else None
        self.norm = LayerNorm(config) if types_and_norm else None
        self.prompt = SoftPrompt(config) if config.soft_prompt else None
        self.dropout = config.dropout_of("embedding")

    def forward(self, input_ids: Tensor, context: Context, token_type_ids: Tensor | None = None) -> Tensor:
        hidden = self.tokens(input_ids)
        if self.types is not None:
            first_type = torch.zeros_like(context.positions)
            hidden = hidden + self.types(first_type if token_type_ids is None else token_type_ids)
        if self.positions is not None:
            hidden = hidden + self.positions(context.positions)
        if self.norm is not None:
            hidden = self.norm(hidden)
        if self.prompt is not None and context.prompt:
            hidden = self.prompt(hidden)
        return dropout(context.pack(hidden), self.dropout, self.training)


class Attention(nn.Module):
    """`qkv`'s outputs go group by group: a group's query heads, its key head, its value head.

    So any whole number of groups is a smaller attention, which is what a tensor-parallel rank holds.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.queries_per_key = config.heads // config.kv_heads
        self.dropout = config.dropout_of("attention")
        width = (config.heads + 2 * config.kv_heads) * config.head_size
        self.qkv = ops.Linear(config.hidden, width, bias=config.attention_bias)
        self.out = ops.Linear(config.hidden, config.hidden, bias=config.attention_bias)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        qkv = self.qkv(hidden)
        # Packed states are one long row here.
        qkv = context.unpack(qkv) if context.sequences is None else qkv[None]
        groups = qkv.unflatten(-1, (-1, self.queries_per_key + 2, self.head_size))
        q, k, v = (
            part.flatten(2, 3).transpose(1, 2) for part in groups.split([self.queries_per_key, 1, 1], 3)
        )
        if context.rotary is not None:
            q, k = ops.rotary(q, *context.rotary), ops.rotary(k, *context.rotary)
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        hw, rate = accelerator_for(q.device), self.dropout if self.training else 0.0
        if context.sequences is None:
            seen = hw.attention(q, k, v, context.mask, dropout=rate)
            return self.out(context.pack(seen.transpose(1, 2).flatten(2)))
        q, k, v = (part.squeeze(0).transpose(0, 1) for part in (q, k, v))
        seen = hw.packed_attention(q, k, v, context.sequences, causal=context.mask.is_causal, dropout=rate)
        return self.out(seen.flatten(1))


class MLP(nn.Module):
    # Lets --tile-linear run it on a few tokens at a time.
    position_wise = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.approximate = config.gelu
        self.up = ops.Linear(config.hidden, config.mlp)
        self.down = ops.Linear(config.mlp, config.hidden)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(ops.gelu(self.up(hidden), self.approximate))


class GatedMLP(nn.Module):
    position_wise = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = ops.Linear(config.hidden, config.mlp, bias=False)
        self.up = ops.Linear(config.hidden, config.mlp, bias=False)
        self.down = ops.Linear(config.mlp, config.hidden, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(ops.swiglu(self.gate(hidden), self.up(hidden)))


class Block(nn.Module):
    """Attention and an MLP, each with a norm. A family's `forward` says how they meet."""

    column_parallel: tuple[str, ...] = ("attention.qkv", "mlp.up")
    row_parallel: tuple[str, ...] = ("attention.out", "mlp.down")

    def __init__(
        self,
        config: ModelConfig,
        norm: type[LayerNorm | RMSNorm] = LayerNorm,
        mlp: type[MLP | GatedMLP] = MLP,
    ) -> None:
        super().__init__()
        self.attention_norm = norm(config)
        self.attention = Attention(config)
        self.mlp_norm = norm(config)
        self.mlp = mlp(config)
        self.dropout = config.dropout

    def drop(self, hidden: Tensor) -> Tensor:
        return dropout(hidden, self.dropout, self.training)
