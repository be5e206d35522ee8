"""InternLM: RMSNorm, SwiGLU, rotary positions and grouped queries. Without attention biases it is Llama."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.decoder import Decoder
from accel.models.layers import Block, GatedMLP, RMSNorm


class InternLMBlock(Block):
    column_parallel = ("attention.qkv", "mlp.gate", "mlp.up")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, RMSNorm, GatedMLP)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden = hidden + self.drop(self.attention(self.attention_norm(hidden), context))
        return hidden + self.drop(self.mlp(self.mlp_norm(hidden)))


class InternLM(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, [InternLMBlock(config) for _ in range(config.layers)], RMSNorm(config))
