"""Models that accel did not write: Transformers' classes, and one with a spec of its author's."""

import torch
import torch.nn.functional as F
from torch import nn

import accel
from tests.engines import reference
from tests.engines.reference import LENGTH, VOCAB, seeded


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.query_norm = nn.LayerNorm(4)

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        seen = F.scaled_dot_product_attention(self.query_norm(q), k, v, is_causal=True)
        return self.out(seen.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), Attention()
        self.up, self.down = nn.Linear(16, 22), nn.Linear(22, 16)
        self.register_buffer("gain", torch.rand(()) + 0.5)

    def forward(self, x, scale):
        x = x + self.attention(self.norm(x)) * scale
        return x + self.down(F.gelu(self.up(x))) * self.gain


class Gpt(nn.Module):
    """It computes its own loss, and has parameters that the spec leaves to every stage."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, 16)
        self.positions = nn.Parameter(torch.randn(LENGTH, 16))
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, VOCAB)

    def forward(self, ids, targets=None):
        x = self.tokens(ids) + self.positions
        for layer in self.layers:
            x = layer(x, self.scale)
        logits = self.head(self.norm(x))
        return logits if targets is None else F.cross_entropy(logits.view(-1, VOCAB), targets.flatten())

    def model_spec(self):
        return accel.ModelSpec(
            blocks="layers",
            first_stage=["tokens"],
            last_stage=["norm", "head"],
            headless={"targets": None},
            split={
                "tokens": "vocabulary",
                **{f"layers.*.attention.{name}": "columns" for name in ("query", "key", "value")},
                "layers.*.attention.query_norm": "per-head",
                "layers.*.attention.out": "rows",
                "layers.*.up": "columns",
                "layers.*.down": "rows",
                "head": "vocabulary",
            },
            heads=4,
        )


def from_transformers(name, **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=VOCAB,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        initializer_range=0.2,
        **sizes | options,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora():
    import peft

    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(MODELS["llama"](), settings)


MODELS = {
    "llama": lambda: from_transformers("Llama", num_key_value_heads=2),
    "llama-tied": lambda: from_transformers("Llama", num_key_value_heads=2, tie_word_embeddings=True),
    "qwen3": lambda: from_transformers("Qwen3", num_key_value_heads=2, head_dim=8),
    "qwen3-tied": lambda: from_transformers(
        "Qwen3", num_key_value_heads=2, head_dim=8, tie_word_embeddings=True
    ),
    "neox": lambda: from_transformers("GPTNeoX", rotary_pct=0.5),
    "neox-tied": lambda: from_transformers("GPTNeoX", rotary_pct=0.5, tie_word_embeddings=True),
    "mixtral": lambda: from_transformers("Mixtral", num_key_value_heads=2, num_local_experts=4),
    "phi3": lambda: from_transformers("Phi3"),
    "gemma3": lambda: from_transformers("Gemma3Text", num_key_value_heads=2, head_dim=8, sliding_window=4),
    "lora": with_lora,
    "own-spec": Gpt,
}


def build(name):
    return seeded(MODELS[name])


def loss_fn(model, batch):
    if isinstance(model, Gpt):
        return model(batch["input_ids"], batch["labels"])
    # Transformers shifts the labels, and the reference batches' are shifted already.
    labels = F.pad(batch["labels"][:, :-1], (1, 0), value=-100)
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


def batch_at(step):
    batch = reference.batch_at(step)
    batch["labels"][:, -1] = -100
    return batch
