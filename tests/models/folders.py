"""Small random models of Transformers, saved as a user's folders are."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.tiny import scramble

SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"head_dim": 16, "tie_word_embeddings": True}),
    "llama3": ("LlamaForCausalLM", GROUPED | {"rope_parameters": LLAMA3_ROPE}),
    # Its files keep the experts apart. With more than ten, their order is not that of the alphabet.
    "mixtral": ("MixtralForCausalLM", GROUPED | {"num_local_experts": 11, "intermediate_size": 8}),
    # Each router has a stored buffer.
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        GROUPED | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    # Its head has another name in the files.
    "neox": ("GPTNeoXForCausalLM", {"intermediate_size": 48}),
    # Its linear layers are transposed.
    "gpt2": ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}),
    "mamba": ("MambaForCausalLM", {"state_size": 4}),
    # It computes its loss in its own way.
    "trocr": ("TrOCRForCausalLM", {"decoder_ffn_dim": 48, "decoder_start_token_id": 1}),
}


def theirs(name, **options):
    class_name, own = MODELS[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = scramble(kind(kind.config_class(**SIZES | own | options))).eval()
    for key, buffer in model.named_buffers():
        if key in model.state_dict():
            buffer.uniform_(-0.1, 0.1)
    return model


def saved(name, folder, dtype=torch.float32, shard="50GB", **options):
    """Saves a model, and returns it as Transformers loads it."""
    model = theirs(name, **options)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return type(model).from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
