"""StableLM: LayerNorm, SwiGLU, and rotary positions on part of each head.

A fifth family, written as a new one of accel's would be. test_new_family.py adds its line to the registry.
"""

from accel.models.decoder import Decoder
from accel.models.family import Family, Format, size_keys
from accel.models.layers import Block, GatedMLP, LayerNorm


class StableLMBlock(Block):
    column_parallel = ("attention.qkv", "mlp.gate", "mlp.up")

    def __init__(self, config):
        super().__init__(config, LayerNorm, GatedMLP)

    def forward(self, hidden, context):
        hidden = hidden + self.attention(self.attention_norm(hidden), context)
        return hidden + self.drop(self.mlp(self.mlp_norm(hidden)))


class StableLM(Decoder):
    def __init__(self, config):
        super().__init__(config, [StableLMBlock(config) for _ in range(config.layers)], LayerNorm(config))


_HUGGING_FACE = Format(
    model_type="stablelm",
    classes="StableLm",
    keys={
        **size_keys(vocab_size=50304, hidden=2560, layers=32, heads=32, mlp=6912, max_positions=4096),
        "kv_heads": ("num_key_value_heads", 32),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "rotary_share": ("partial_rotary_factor", 0.25),
        "rotary_base": ("rope_theta", 10000.0),
        "tied": ("tie_word_embeddings", False),
    },
    fixed={
        "hidden_act": "silu",
        "use_qkv_bias": False,
        "qk_layernorm": False,
        "use_parallel_residual": False,
    },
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
    },
)

FAMILY = Family(
    build=StableLM,
    tasks=("lm",),
    defaults={"vocab_size": 50304, "rotary_share": 0.25, "attention_bias": False, "tied": False},
    grouped_queries=True,
    presets={"StableLM_3B": {"hidden": 2560, "seq_len": 4096, "layers": 32, "heads": 32, "mlp": 6912}},
    formats=(_HUGGING_FACE,),
)
