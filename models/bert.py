"""BERT: a norm after each sublayer, and attention in both directions."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.encoder import Encoder
from accel.models.fused import fused_block
from accel.models.layers import Block


class BertBlock(Block):
    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        if (out := fused_block(self, hidden, context, norm_first=False)) is not None:
            return out
        hidden = self.attention_norm(hidden + self.drop(self.attention(hidden, context)))
        return self.mlp_norm(hidden + self.drop(self.mlp(hidden)))


class Bert(Encoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, [BertBlock(config) for _ in range(config.layers)])
