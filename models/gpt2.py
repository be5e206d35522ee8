"""GPT-2: learned positions, a norm before each sublayer, and a head tied to the embedding."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.decoder import Decoder
from accel.models.fused import fused_block
from accel.models.layers import Block, LayerNorm


class GPT2Block(Block):
    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        if (out := fused_block(self, hidden, context, norm_first=True)) is not None:
            return out
        hidden = hidden + self.drop(self.attention(self.attention_norm(hidden), context))
        return hidden + self.drop(self.mlp(self.mlp_norm(hidden)))


class GPT2(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, [GPT2Block(config) for _ in range(config.layers)], LayerNorm(config))
