"""Between the tensors of a Transformers checkpoint and our parameters."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from accel.models.config import ModelConfig

# Our module to theirs. Several of theirs make one fused projection.
_LLAMA = {
    "embedding.tokens": "model.embed_tokens",
    "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
    "blocks.{}.attention.qkv": " ".join(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "blocks.{}.attention.out": "model.layers.{}.self_attn.o_proj",
    "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "blocks.{}.mlp.up": "model.layers.{}.mlp.up_proj",
    "blocks.{}.mlp.down": "model.layers.{}.mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
    "classifier": "score",
}
_MODULES = {
    "gpt2": {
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
    "gpt_neox": {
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
    "llama": _LLAMA,
    "internlm": _LLAMA,
    "internlm2": {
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
    "bert": {
        "embedding.tokens": "bert.embeddings.word_embeddings",
        "embedding.positions": "bert.embeddings.position_embeddings",
        "embedding.types": "bert.embeddings.token_type_embeddings",
        "embedding.norm": "bert.embeddings.LayerNorm",
        "blocks.{}.attention.qkv": " ".join(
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
}
BERT_HEAD_BIAS = "cls.predictions.bias"
# Buffers that older versions of Transformers saved, all of which follow from the config.
_DERIVED = re.compile(r".*\.((attn|attention)\.(masked_)?bias|inv_freq|position_ids|token_type_ids)")
_BASE_MODEL = re.compile(r"^(transformer|gpt_neox|model|bert)\.")


def is_body(name: str) -> bool:
    """Whether every model of the family has this parameter of ours, whatever its task."""
    return name.startswith(("embedding.", "blocks.", "norm."))


def is_derived(their_name: str) -> bool:
    return _DERIVED.fullmatch(their_name) is not None


def canonical(their_name: str) -> str:
    """One spelling for a tensor that was saved with or without its head, by old or new versions."""
    name = _BASE_MODEL.sub("", their_name).replace("embed_out.", "lm_head.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def tensor_names(model_type: str, config: ModelConfig) -> dict[str, list[str]]:
    """Each parameter that a model of this config may have, to the names of its tensors in their files."""
    modules = dict(_MODULES[model_type])
    if config.task == "regress":
        modules["regressor"] = modules.pop("classifier")
    elif config.task == "multitask":
        modules["regressor"] = "regressor"
    names = {}
    for ours, theirs in modules.items():
        for layer in range(config.layers if "{}" in ours else 1):
            for kind in ("weight", "bias") if _has_bias(ours, config) else ("weight",):
                names[f"{ours.format(layer)}.{kind}"] = [
                    f"{part.format(layer)}.{kind}" for part in theirs.split()
                ]
    return names


def _has_bias(module: str, config: ModelConfig) -> bool:
    if ".attention." in module:
        return config.attention_bias
    if module.startswith("embedding.") and module != "embedding.norm":
        return False
    return config.family == "bert" or (config.family != "internlm" and is_body(f"{module}."))


def join(name: str, tensors: Sequence[Tensor], config: ModelConfig) -> Tensor:
    """Our parameter `name`, from their tensors. Their NeoX and InternLM2 already group qkv as we do."""
    if _is_conv1d(name, config):
        tensors = [tensors[0].t()]
    if config.family == "gpt2" and ".qkv." in name:
        tensors = tensors[0].chunk(3)
    if len(tensors) == 1:
        return tensors[0]
    groups = [part.unflatten(0, (config.kv_heads, -1, config.head_size)) for part in tensors]
    return torch.cat(groups, dim=1).flatten(0, 2)


def split(name: str, tensor: Tensor, config: ModelConfig) -> list[Tensor]:
    """The reverse of `join`, for the formats that are written."""
    tensors = split_outputs(name, tensor, config)
    return [tensors[0].t()] if _is_conv1d(name, config) else tensors


def split_outputs(name: str, tensor: Tensor, config: ModelConfig) -> list[Tensor]:
    """A tensor with a row for each output of our layer, as their layers divide and order those."""
    tensors = [tensor]
    if ".qkv." in name and config.family != "neox":
        groups = tensor.unflatten(0, (config.kv_heads, -1, config.head_size))
        tensors = [
            part.flatten(0, 2) for part in groups.split([config.heads // config.kv_heads, 1, 1], dim=1)
        ]
    if config.family == "gpt2" and ".qkv." in name:
        tensors = [torch.cat(tensors)]
    return tensors


def _is_conv1d(name: str, config: ModelConfig) -> bool:
    """Transformers' GPT-2 stores the matrices of its blocks transposed."""
    return config.family == "gpt2" and name.startswith("blocks.") and "norm" not in name
