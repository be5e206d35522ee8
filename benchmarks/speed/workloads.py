"""The models and batches that every contestant trains on."""

from dataclasses import dataclass, replace

import numpy as np

IGNORED = -100
LR, CLIP = 3e-4, 1.0
_BATCHES = 8

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    model: str
    layers: int
    hidden: int
    heads: int
    batch: int
    seq_len: int
    vocabulary: int
    # In one round: turns that each contestant takes, and steps in a turn.
    turns: int
    steps: int
    # The contestant that stands for accel, and those that it is set against, one heat after another.
    ours: str = "accel_train"
    heats: tuple[tuple[str, ...], ...] = (("accelerate", "deepspeed", "plain_eager", "plain_compiled"),)
    dropout: float = 0.0
    # For Llama, whose rows are padded.
    kv_heads: int | None = None
    mlp: int | None = None

    def __str__(self) -> str:
        rows = {
            "bert": f"16 to {self.seq_len} tokens, 15% masked",
            "llama": f"{self.seq_len // 8} to {self.seq_len} tokens, the second half of each labelled",
        }.get(self.model, f"{self.seq_len} tokens")
        return (
            f"{self.model}, {self.layers} × {self.hidden}, {self.heads} heads, "
            f"{self.batch} rows of {rows}, vocabulary {self.vocabulary:,}, dropout {self.dropout:g}"
        )

    def settings(self) -> dict[str, object]:
        """As flags of `accel train`."""
        names = ("model", "layers", "hidden", "heads", "batch", "seq_len")
        return {name: getattr(self, name) for name in names} | {"lr": LR, "clip": CLIP}

    def model_options(self) -> dict[str, object]:
        """As options of accel's models. Llama's are those of SmolLM2."""
        names = ("layers", "hidden", "heads", "kv_heads", "mlp", "seq_len", "dropout")
        options = {name: getattr(self, name) for name in names} | {"vocab_size": self.vocabulary}
        smol = {"tied": True, "attention_bias": False, "rotary_base": 1e5, "norm_eps": 1e-5}
        return options | (smol if self.model == "llama" else {})

    def batches(self) -> list[Arrays]:
        """Tokens are drawn by Zipf's law, so that the loss falls. A causal model's labels are shifted."""
        random = np.random.default_rng(0)
        odds = 1 / np.arange(1, self.vocabulary + 1)
        drawn = random.choice(self.vocabulary, (_BATCHES, self.batch, self.seq_len + 1), p=odds / odds.sum())
        if self.model == "bert":
            return [_masked(rows[:, 1:], random, self.vocabulary - 1) for rows in drawn]
        if self.model == "llama":
            return [_answered(rows[:, 1:], random) for rows in drawn]
        return [{"input_ids": rows[:, :-1].copy(), "labels": rows[:, 1:].copy()} for rows in drawn]

    def necessary_flops(self) -> float:
        """A step's matmuls, forward and back, without padding, hidden keys or unlabelled positions."""
        total = 0.0
        key_width = self.hidden * (self.kv_heads or self.heads) // self.heads
        mlp = 3 * self.mlp if self.mlp else 8 * self.hidden
        for batch in self.batches():
            lengths = batch.get("attention_mask", np.ones_like(batch["labels"])).sum(1)
            pairs = lengths**2 if self.model == "bert" else lengths * (lengths + 1) / 2
            block = (2 * self.hidden + 2 * key_width + mlp) * lengths.sum() + 2 * pairs.sum()
            head = self.vocabulary + (self.hidden if self.model == "bert" else 0)
            total += 6 * self.hidden * (self.layers * block + head * (batch["labels"] != IGNORED).sum())
        return float(total) / _BATCHES


def _masked(ids: np.ndarray, random: np.random.Generator, mask_id: int) -> Arrays:
    rows, width = ids.shape
    lengths = random.permutation(np.linspace(16, width, rows).round().astype(np.int64))
    real = np.arange(width) < lengths[:, None]
    chosen = np.zeros_like(real)
    positions = np.full((rows, round(0.15 * width)), -1)
    for row, length in enumerate(lengths):
        columns = np.sort(random.choice(length, round(0.15 * length), replace=False))
        chosen[row, columns] = True
        positions[row, : len(columns)] = columns
    return {
        "input_ids": np.where(chosen, mask_id, ids * real),
        "attention_mask": real.astype(np.int64),
        "labels": np.where(chosen, ids, IGNORED),
        "masked_positions": positions,
    }


def _answered(ids: np.ndarray, random: np.random.Generator) -> Arrays:
    rows, width = ids.shape
    lengths = random.permutation(np.linspace(width // 8, width, rows).round().astype(np.int64))[:, None]
    real = np.arange(width) < lengths
    answers = np.where(real & (np.arange(width) >= lengths // 2), ids, IGNORED)
    return {
        "input_ids": ids * real,
        "attention_mask": real.astype(np.int64),
        "labels": np.roll(answers, -1, axis=1),
    }


_BERT = Workload("bert", 4, 256, 4, batch=16, seq_len=128, vocabulary=30522, turns=4, steps=2)
WORKLOADS = {
    "small": Workload("gpt2", 4, 128, 4, batch=12, seq_len=64, vocabulary=65, turns=8, steps=20),
    "vocab": Workload("gpt2", 6, 384, 6, batch=8, seq_len=256, vocabulary=50257, turns=3, steps=1),
    "bert": replace(_BERT, heats=((*_BERT.heats[0], "accel_fused"),)),
    "bert-dropout": replace(_BERT, dropout=0.1, ours="accel_fused", heats=(("accelerate", "deepspeed"),)),
    "finetune": Workload(
        *("llama", 30, 576, 9),
        batch=8,
        seq_len=256,
        vocabulary=49152,
        turns=3,
        steps=1,
        ours="accel_fused",
        # All at once would need 30 GB.
        heats=(
            ("accelerate", "padding_free", "accel_train"),
            ("deepspeed", "plain_eager", "plain_compiled"),
            ("liger",),
        ),
        kv_heads=3,
        mlp=1536,
    ),
}
