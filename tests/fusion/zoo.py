"""Small random models of many of Transformers' architectures, and batches for them."""

import torch

VOCABULARY = 50
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
EAGER = {"attn_implementation": "eager"}

# Each has its model type, its Auto class, its options, and what must be fused: attention, padding, head.
ZOO = {
    "llama": ("llama", "CausalLM", GROUPED, "aph"),
    "llama-wide": (
        "llama",
        "CausalLM",
        {"hidden_size": 96, "intermediate_size": 80, "vocab_size": 99},
        "aph",
    ),
    "llama-eager": ("llama", "CausalLM", GROUPED | EAGER, "aph"),
    "mistral-window": ("mistral", "CausalLM", GROUPED | {"sliding_window": 4}, "aph"),
    "qwen3": ("qwen3", "CausalLM", GROUPED, "aph"),
    "gemma2-caps": (
        "gemma2",
        "CausalLM",
        GROUPED
        | EAGER
        | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "ph",
    ),
    "gemma3": ("gemma3_text", "CausalLM", GROUPED | {"sliding_window": 32}, "aph"),
    "gpt-oss-sinks": ("gpt_oss", "CausalLM", GROUPED | EXPERTS | {"sliding_window": 6}, "ph"),
    "granite-scaled": ("granite", "CausalLM", {"logits_scaling": 4.0, "attention_multiplier": 0.3}, "aph"),
    "cohere": ("cohere", "CausalLM", {}, "aph"),
    "olmo2": ("olmo2", "CausalLM", {}, "aph"),
    "phi3": ("phi3", "CausalLM", {}, "aph"),
    "mixtral": ("mixtral", "CausalLM", GROUPED | EXPERTS, "aph"),
    "mixtral-auxiliary": (
        "mixtral",
        "CausalLM",
        GROUPED | EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
        "ah",
    ),
    "llama4": ("llama4_text", "CausalLM", GROUPED | EXPERTS | {"no_rope_layers": [1, 0]}, "ah"),
    "lfm2-convolution": ("lfm2", "CausalLM", GROUPED | {"layer_types": ["conv", "full_attention"]}, "aph"),
    "gpt2": ("gpt2", "CausalLM", {}, "aph"),
    "neox": ("gpt_neox", "CausalLM", {}, "aph"),
    "opt": ("opt", "CausalLM", {"ffn_dim": 48, "word_embed_proj_dim": 32}, "aph"),
    "bloom-alibi": ("bloom", "CausalLM", {}, "h"),
    "mamba": ("mamba", "CausalLM", {}, "h"),
    "bert": ("bert", "MaskedLM", {}, "aph"),
    "roberta": ("roberta", "MaskedLM", {}, "aph"),
    "modernbert": (
        "modernbert",
        "MaskedLM",
        {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        "aph",
    ),
    "bert-tokens": ("bert", "TokenClassification", {"num_labels": VOCABULARY}, "ap"),
    "bert-rows": ("bert", "SequenceClassification", {}, "ap"),
    "llama-rows": ("llama", "SequenceClassification", GROUPED, "ap"),
    "t5": (
        "t5",
        "Seq2SeqLM",
        {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 0},
        "h",
    ),
}


def build(name, **changes):
    """Without dropout, and with weights large enough for every part to matter."""
    import transformers

    kind, auto, options, _ = ZOO[name]
    options = SIZES | options | changes
    attention = options.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(kind, **options)
    for key, value in vars(config).items():
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float) and key not in changes:
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.train()


def batch(name="llama", lengths=(14, 9, 2, 12), left=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keep = torch.arange(14) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, keep.shape, generator=generator) * keep
    labels = ids.masked_fill(~keep | (torch.rand(keep.shape, generator=generator) < 0.4), -100)
    rows = {"input_ids": ids, "attention_mask": keep.long(), "labels": labels}
    rows = {key: value.flip(1) if left else value for key, value in rows.items()}
    return rows | {"labels": ids[:, 0] % 2} if name.endswith("-rows") else rows
