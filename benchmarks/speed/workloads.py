"""The models and batches that every contestant trains on."""

from dataclasses import dataclass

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

    def __str__(self) -> str:
        rows = (
            f"16 to {self.seq_len} tokens, 15% masked" if self.model == "bert" else f"{self.seq_len} tokens"
        )
        return (
            f"{self.model}, {self.layers} × {self.hidden}, {self.heads} heads, "
            f"{self.batch} rows of {rows}, vocabulary {self.vocabulary:,}"
        )

    def settings(self) -> dict[str, object]:
        """As flags of `accel train`."""
        names = ("model", "layers", "hidden", "heads", "batch", "seq_len")
        return {name: getattr(self, name) for name in names} | {"lr": LR, "clip": CLIP}

    def batches(self) -> list[Arrays]:
        """Tokens are drawn by Zipf's law, so that the loss falls. A causal model's labels are shifted."""
        random = np.random.default_rng(0)
        odds = 1 / np.arange(1, self.vocabulary + 1)
        drawn = random.choice(self.vocabulary, (_BATCHES, self.batch, self.seq_len + 1), p=odds / odds.sum())
        if self.model == "bert":
            return [_masked(rows[:, 1:], random, self.vocabulary - 1) for rows in drawn]
        return [{"input_ids": rows[:, :-1].copy(), "labels": rows[:, 1:].copy()} for rows in drawn]

    def necessary_flops(self) -> float:
        """A step's products, forward and back, without padding, hidden keys or unlabelled positions."""
        total = 0.0
        for batch in self.batches():
            lengths = batch.get("attention_mask", np.ones_like(batch["labels"])).sum(1)
            pairs = lengths**2 if self.model == "bert" else lengths * (lengths + 1) / 2
            block = 12 * self.hidden * lengths.sum() + 2 * pairs.sum()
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


WORKLOADS = {
    "small": Workload("gpt2", 4, 128, 4, batch=12, seq_len=64, vocabulary=65, turns=8, steps=20),
    "vocab": Workload("gpt2", 6, 384, 6, batch=8, seq_len=256, vocabulary=50257, turns=3, steps=1),
    "bert": Workload("bert", 4, 256, 4, batch=16, seq_len=128, vocabulary=30522, turns=4, steps=2),
}
