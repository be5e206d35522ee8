"""The models as one would write them for speed: fused qkv, SDPA, a head on labelled tokens only."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.models.config import ModelConfig


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden
        self.heads, self.gelu, self.norm_first = config.heads, config.gelu, config.family == "gpt2"
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.attention = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)})
        self.mlp_norm = nn.LayerNorm(width, config.norm_eps)
        self.mlp = nn.ModuleDict({"up": nn.Linear(width, config.mlp), "down": nn.Linear(config.mlp, width)})

    def attend(self, x: Tensor, keep: Tensor | None) -> Tensor:
        parts = self.attention["qkv"](x).unflatten(-1, (self.heads, 3, -1)).unbind(3)
        q, k, v = (part.transpose(1, 2) for part in parts)
        seen = F.scaled_dot_product_attention(q, k, v, keep, is_causal=keep is None)
        return self.attention["out"](seen.transpose(1, 2).flatten(2))

    def expand(self, x: Tensor) -> Tensor:
        return self.mlp["down"](F.gelu(self.mlp["up"](x), approximate=self.gelu))

    def forward(self, x: Tensor, keep: Tensor | None) -> Tensor:
        if self.norm_first:
            x = x + self.attend(self.attention_norm(x), keep)
            return x + self.expand(self.mlp_norm(x))
        x = self.attention_norm(x + self.attend(x, keep))
        return self.mlp_norm(x + self.expand(x))


class PlainModel(nn.Module):
    """Its parameters have the names of accel's, so that it can start from the same weights."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, is_bert = config.hidden, config.family == "bert"
        self.embedding = nn.ModuleDict()
        self.embedding["tokens"] = nn.Embedding(config.vocab_size, width)
        self.embedding["positions"] = nn.Embedding(config.max_positions, width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Linear(width, config.vocab_size, bias=is_bert)
        self.head.weight = self.embedding["tokens"].weight
        if is_bert:
            self.embedding["types"] = nn.Embedding(config.token_types, width)
            self.embedding["norm"] = nn.LayerNorm(width, config.norm_eps)
            self.transform = nn.ModuleDict({"dense": nn.Linear(width, width)})
            self.transform["norm"] = nn.LayerNorm(width, config.norm_eps)
        else:
            self.norm = nn.LayerNorm(width, config.norm_eps)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        masked: Tensor | None = None,
    ) -> Tensor:
        """For BERT, `masked` indexes the labelled tokens of the flattened batch."""
        x = self.embedding["tokens"](input_ids) + self.embedding["positions"].weight
        keep = None
        if attention_mask is not None:
            x = self.embedding["norm"](x + self.embedding["types"].weight[0])
            keep = attention_mask[:, None, None, :].bool()
        for block in self.blocks:
            x = block(x, keep)
        x, labels = x.flatten(0, 1), labels.flatten()
        if masked is None:
            return F.cross_entropy(self.head(self.norm(x)), labels)
        x = self.transform["norm"](F.gelu(self.transform["dense"](x[masked])))
        return F.cross_entropy(self.head(x), labels[masked])


class LlamaBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.head_size = config.hidden, config.head_size
        self.group = config.heads // config.kv_heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, config.norm_eps) for _ in range(2))
        self.attention = _unbiased(qkv=(width, width + 2 * width // self.group), out=(width, width))
        self.mlp = _unbiased(gate=(width, config.mlp), up=(width, config.mlp), down=(config.mlp, width))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        groups = self.attention["qkv"](self.attention_norm(x)).unflatten(
            -1, (-1, self.group + 2, self.head_size)
        )
        q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in groups.split([self.group, 1, 1], 3))
        q, k = (part * cos + part.roll(self.head_size // 2, -1) * sin for part in (q, k))
        # The padding comes last, so no real token sees it.
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.attention["out"](seen.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.mlp["down"](F.silu(self.mlp["gate"](normed)) * self.mlp["up"](normed))


class PlainLlama(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.ModuleDict({"tokens": nn.Embedding(config.vocab_size, config.hidden)})
        self.blocks = nn.ModuleList(LlamaBlock(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden, config.norm_eps)
        frequencies = config.rotary_base ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        angles = torch.outer(torch.arange(config.seq_len), frequencies)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1))

    def forward(self, input_ids: Tensor, labels: Tensor, attention_mask: Tensor, masked: Tensor) -> Tensor:
        x = self.embedding["tokens"](input_ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = F.linear(self.norm(x.flatten(0, 1)[masked]), self.embedding["tokens"].weight)
        return F.cross_entropy(logits, labels.flatten()[masked])


def _unbiased(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
