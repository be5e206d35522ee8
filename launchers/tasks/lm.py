"""Predict the next token."""

import numpy as np

from accel.launchers.data.dataset import Dataset
from accel.launchers.tasks.base import IGNORE, Arrays, Batch, Task, perplexity
from accel.launchers.tasks.windows import Windows


class NextToken(Task):
    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        super().__init__(data, seq_len, seed)
        self.windows = Windows(data, self._room(0), seed, lookahead=1)

    def size(self, part: str) -> int:
        return self.windows.count(part)

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        starts, lengths = self.windows.spans(part, numbers)
        ids = self.data.text[part].take(starts[:, None] + np.arange(self.seq_len + 1))
        # What fills a short row needs no mask: it comes after every counted token, and attention is causal.
        counted = np.arange(self.seq_len) < lengths[:, None]
        return {"input_ids": ids[:, :-1], "labels": np.where(counted, ids[:, 1:], IGNORE)}

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORE).sum())

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}
