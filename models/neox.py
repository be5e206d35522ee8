"""GPT-NeoX: rotary positions on part of each head, and attention beside the MLP instead of before it."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.decoder import Decoder
from accel.models.family import Family, Format, size_keys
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


_HUGGING_FACE = Format(
    model_type="gpt_neox",
    classes="GPTNeoX",
    keys={
        **size_keys(vocab_size=50432, hidden=6144, layers=44, heads=64, mlp=24576, max_positions=2048),
        "gelu": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "attention_bias": ("attention_bias", True),
        "parallel_residual": ("use_parallel_residual", True),
        "rotary_share": ("rotary_pct", 0.25),
        "rotary_base": ("rotary_emb_base", 10000.0),
        "tied": ("tie_word_embeddings", False),
    },
    base="gpt_neox",
    modules={
        "embedding.tokens": "gpt_neox.embed_in",
        "blocks.{}.attention_norm": "gpt_neox.layers.{}.input_layernorm",
        "blocks.{}.attention.qkv": "gpt_neox.layers.{}.attention.query_key_value",
        "blocks.{}.attention.out": "gpt_neox.layers.{}.attention.dense",
        "blocks.{}.mlp_norm": "gpt_neox.layers.{}.post_attention_layernorm",
        "blocks.{}.mlp.up": "gpt_neox.layers.{}.mlp.dense_h_to_4h",
        "blocks.{}.mlp.down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
        "classifier": "score",
    },
    respellings={"lm_head.": "embed_out."},
)

FAMILY = Family(
    build=NeoX,
    aliases=("gpt-neox", "gpt_neox"),
    defaults={"vocab_size": 50304, "rotary_share": 0.25, "parallel_residual": True, "tied": False},
    formats=(_HUGGING_FACE,),
)
