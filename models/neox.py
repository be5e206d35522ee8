"""GPT-NeoX: rotary positions on part of each head, and attention beside the MLP instead of before it."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.decoder import Decoder
from accel.models.layers import Block, LayerNorm


class NeoXBlock(Block):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.parallel_residual = config.parallel_residual

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        attended = self.drop(self.attention(self.attention_norm(hidden), context))
        if self.parallel_residual:
            return self.drop(self.mlp(self.mlp_norm(hidden))) + attended + hidden
        hidden = hidden + attended
        return hidden + self.drop(self.mlp(self.mlp_norm(hidden)))


class NeoX(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, [NeoXBlock(config) for _ in range(config.layers)], LayerNorm(config))
