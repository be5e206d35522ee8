"""BERT: a norm after each sublayer, and attention in both directions."""

from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.context import Context
from accel.models.encoder import Encoder
from accel.models.family import Family, Format, size_keys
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


_HUGGING_FACE = Format(
    model_type="bert",
    classes="Bert",
    keys={
        **size_keys(vocab_size=30522, hidden=768, layers=12, heads=12, mlp=3072, max_positions=512),
        "gelu": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "classifier_dropout": ("classifier_dropout", None),
        "token_types": ("type_vocab_size", 2),
        "tied": ("tie_word_embeddings", True),
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    base="bert",
    modules={
        "embedding.tokens": "bert.embeddings.word_embeddings",
        "embedding.positions": "bert.embeddings.position_embeddings",
        "embedding.types": "bert.embeddings.token_type_embeddings",
        "embedding.norm": "bert.embeddings.LayerNorm",
        "blocks.{}.attention.qkv": tuple(
            f"bert.encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")
        ),
        "blocks.{}.attention.out": "bert.encoder.layer.{}.attention.output.dense",
        "blocks.{}.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.mlp.up": "bert.encoder.layer.{}.intermediate.dense",
        "blocks.{}.mlp.down": "bert.encoder.layer.{}.output.dense",
        "blocks.{}.mlp_norm": "bert.encoder.layer.{}.output.LayerNorm",
        "transform.dense": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "pooler": "bert.pooler.dense",
        "next_sentence": "cls.seq_relationship",
        "classifier": "classifier",
    },
    head_bias="cls.predictions.bias",
    respellings={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
)

FAMILY = Family(
    build=Bert,
    tasks=("mlm", "pretrain", "classify", "regress", "multitask"),
    defaults={"vocab_size": 30522, "norm_eps": 1e-12},
    causal=False,
    norm_first=False,
    block_kernel=True,
    formats=(_HUGGING_FACE,),
)
