"""GPT-2: learned positions, a norm before each sublayer, and a head tied to the embedding."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.decoder import Decoder
from accel.models.family import Family, Format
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


_HUGGING_FACE = Format(
    model_type="gpt2",
    classes="GPT2",
    language_model="LMHeadModel",
    keys={
        "vocab_size": ("vocab_size", 50257),
        "hidden": ("n_embd", 768),
        "layers": ("n_layer", 12),
        "heads": ("n_head", 12),
        "mlp": ("n_inner", None),
        "max_positions": ("n_positions", 1024),
        "gelu": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "tied": ("tie_word_embeddings", True),
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "reorder_and_upcast_attn": False,
    },
    base="transformer",
    modules={
        "embedding.tokens": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "blocks.{}.attention_norm": "transformer.h.{}.ln_1",
        "blocks.{}.attention.qkv": "transformer.h.{}.attn.c_attn",
        "blocks.{}.attention.out": "transformer.h.{}.attn.c_proj",
        "blocks.{}.mlp_norm": "transformer.h.{}.ln_2",
        "blocks.{}.mlp.up": "transformer.h.{}.mlp.c_fc",
        "blocks.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "classifier": "score",
    },
    stacked_qkv=True,
    transposed=True,
)

FAMILY = Family(
    build=GPT2,
    aliases=("gpt", "gpt-2"),
    defaults={"vocab_size": 50257, "gelu": "tanh"},
    block_kernel=True,
    formats=(_HUGGING_FACE,),
)
