"""InternLM: RMSNorm, SwiGLU, rotary positions and grouped queries. Without attention biases it is Llama."""

import math
from dataclasses import replace

from torch import Tensor

from accel.models.config import ModelConfig, round_up
from accel.models.context import Context
from accel.models.decoder import Decoder
from accel.models.family import Family, Format, size_keys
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


def _mlp_size(hidden: int, heads: int) -> int:
    """Three matrices of two thirds the usual width cost what two do. Any split of the heads divides it."""
    return round_up(8 * hidden // 3, math.lcm(256 if hidden >= 1024 else 8, heads))


_LLAMA = Format(
    model_type="llama",
    classes="Llama",
    keys={
        **size_keys(vocab_size=32000, hidden=4096, layers=32, heads=32, mlp=11008, max_positions=2048),
        "kv_heads": ("num_key_value_heads", None),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
        "attention_bias": ("attention_bias", False),
        "rotary_base": ("rope_theta", 10000.0),
        "tied": ("tie_word_embeddings", False),
    },
    fixed={"hidden_act": "silu", "mlp_bias": False, "sliding_window": None, "rope_interleaved": False},
    modules={
        "embedding.tokens": "model.embed_tokens",
        "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
        "blocks.{}.attention.qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "blocks.{}.attention.out": "model.layers.{}.self_attn.o_proj",
        "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "blocks.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
        "blocks.{}.mlp.up": "model.layers.{}.mlp.up_proj",
        "blocks.{}.mlp.down": "model.layers.{}.mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
        "classifier": "score",
    },
)
_INTERNLM = replace(
    _LLAMA,
    model_type="internlm",
    classes="InternLM",
    keys={**_LLAMA.keys, "vocab_size": ("vocab_size", 103168), "attention_bias": ("bias", True)},
    has_own_code=True,
)
_INTERNLM2 = replace(
    _INTERNLM,
    model_type="internlm2",
    classes="InternLM2",
    modules={
        "embedding.tokens": "model.tok_embeddings",
        "blocks.{}.attention_norm": "model.layers.{}.attention_norm",
        "blocks.{}.attention.qkv": "model.layers.{}.attention.wqkv",
        "blocks.{}.attention.out": "model.layers.{}.attention.wo",
        "blocks.{}.mlp_norm": "model.layers.{}.ffn_norm",
        "blocks.{}.mlp.gate": "model.layers.{}.feed_forward.w1",
        "blocks.{}.mlp.up": "model.layers.{}.feed_forward.w3",
        "blocks.{}.mlp.down": "model.layers.{}.feed_forward.w2",
        "norm": "model.norm",
        "head": "output",
        "classifier": "score",
    },
)

FAMILY = Family(
    build=InternLM,
    aliases=("llama",),
    defaults={"vocab_size": 103168, "rotary_share": 1.0, "norm_eps": 1e-6, "tied": False},
    grouped_queries=True,
    mlp_size=_mlp_size,
    presets={
        "InternLM_7B": {"hidden": 4096, "seq_len": 2048, "layers": 32, "heads": 32, "mlp": 11008},
        "InternLM_20B": {
            "hidden": 5120,
            "seq_len": 4096,
            "layers": 60,
            "heads": 40,
            "mlp": 13824,
            "attention_bias": False,
        },
    },
    # Llama is first, because Transformers loads that without running remote code.
    formats=(_LLAMA, _INTERNLM, _INTERNLM2),
)
