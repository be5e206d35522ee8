"""Predict the next token."""

import numpy as np

from accel.errors import SettingsError
from accel.launchers.data.dataset import Dataset
from accel.launchers.tasks.base import IGNORE, Arrays, Batch, Task, perplexity
from accel.launchers.tasks.windows import Windows


class NextToken(Task):
    def __init__(self, data: Dataset, seq_len: int, seed: int, separate_documents: bool = False) -> None:
        super().__init__(data, seq_len, seed)
        self.windows = Windows(data, self._room(0), seed, lookahead=1)
        self._end_of_text = data.tokenizer.eos_id if separate_documents else None
        if separate_documents and self._end_of_text is None:
            raise SettingsError(
                f"--separate-documents finds documents by the end-of-text token, and the tokenizer "
                f"{data.tokenizer.name} has none. Use a --tokenizer that has one."
            )

    def size(self, part: str) -> int:
        return self.windows.count(part)

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        starts, lengths = self.windows.spans(part, numbers)
        ids = self.data.text[part].take(starts[:, None] + np.arange(self.seq_len + 1))
        # What fills a short row needs no mask: it comes after every counted token, and attention is causal.
        counted = np.arange(self.seq_len) < lengths[:, None]
        rows = {"input_ids": ids[:, :-1]}
        if self._end_of_text is not None:
            ends = rows["input_ids"] == self._end_of_text
            rows["document_ids"] = ends.cumsum(1) - ends
            # A document's last token must not be trained to predict the next document.
            counted &= ~ends
        return rows | {"labels": np.where(counted, ids[:, 1:], IGNORE)}

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORE).sum())

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}
