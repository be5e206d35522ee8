"""What every family is made of: an embedding, blocks and heads, and the spec that says so."""

from typing import cast

import torch
from torch import Tensor, nn

from accel.backends.deepspeed import whole_shape
from accel.models import lora
from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.families import family_of
from accel.models.layers import Block, Embedding, GatedMLP
from accel.ops import VocabularyHead
from accel.parallel.spec import ModelSpec, Split
from accel.plan.shape import Architecture

# Heads that train along with a soft prompt or LoRA, since no pretrained language model has them.
_TASK_HEADS = ("classifier", "regressor")


class Transformer(nn.Module):
    """A family's constructor adds its heads and then calls `finish`. Build one through `ModelBuilder`."""

    architecture: Architecture

    def __init__(self, config: ModelConfig, embedding: Embedding, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.config = config
        self.embedding = embedding
        self.blocks = nn.ModuleList(blocks)

    def vocabulary_head(self, bias: bool) -> VocabularyHead:
        head = VocabularyHead(self.config.hidden, self.config.vocab_size, bias=bias)
        if self.config.tied:
            head.weight = self.embedding.tokens.weight
        return head

    def finish(self) -> None:
        """Freeze what a soft prompt or LoRA leaves alone, and record the sizes before any splitting."""
        config, family = self.config, family_of(self.config.family)
        if config.lora:
            lora.add_adapters(self, config)
        if config.is_partly_frozen:
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(
                    name.startswith(("embedding.prompt", *_TASK_HEADS)) or lora.is_adapter(name)
                )
        block, embedding = _count(self.blocks[0]), _count(self.embedding)
        self.architecture = Architecture(
            family=config.family,
            layers=config.layers,
            hidden=config.hidden,
            heads=config.heads,
            kv_heads=config.kv_heads,
            mlp=config.mlp,
            vocab=config.vocab_size,
            seq_len=config.seq_len + config.soft_prompt,
            gated_mlp=isinstance(self.blocks[0].mlp, GatedMLP),
            dropout=config.dropout,
            vocabulary_head=config.predicts_tokens,
            tied=config.tied and config.predicts_tokens,
            block_parameters=block,
            embedding_parameters=embedding,
            head_parameters=_count(self) - embedding - block * config.layers,
            rotary=bool(config.rotary_share),
            parallel_residual=config.parallel_residual,
            bidirectional=not family.causal,
            block_kernel=family.block_kernel,
        )

    def model_spec(self) -> ModelSpec:
        children = [name for name, _ in self.named_children()]
        block = cast(Block, self.blocks[0])
        split: dict[str, Split] = {"embedding.tokens": "vocabulary"}
        split |= {f"blocks.*.{name}": "columns" for name in block.column_parallel}
        split |= {f"blocks.*.{name}": "rows" for name in block.row_parallel}
        if self.config.predicts_tokens:
            split["head"] = "vocabulary"
        return ModelSpec(
            blocks="blocks",
            first_stage=["embedding"],
            last_stage=[name for name in children if name not in ("embedding", "blocks")],
            headless={"hidden_only": True},
            split=split,
            heads=self.config.kv_heads,
            position_wise=["blocks.*.mlp"],
            static_graph=True,
            architecture=self.architecture,
        )

    def encode(self, input_ids: Tensor, context: Context, token_type_ids: Tensor | None = None) -> Tensor:
        hidden = self.embedding(input_ids, context, token_type_ids)
        for block in self.blocks:
            hidden = block(hidden, context)
        return hidden


def full_shape(parameter: nn.Parameter) -> torch.Size:
    """Its shape, also in a model built under DeepSpeed's `zero.Init`, which empties it at once."""
    return torch.Size(whole_shape(parameter) or parameter.shape)


def _count(module: nn.Module) -> int:
    return sum(full_shape(parameter).numel() for parameter in module.parameters())
