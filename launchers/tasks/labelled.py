"""One label for each text: a class, or a number."""

from abc import abstractmethod

import numpy as np

from accel.launchers.data.dataset import Dataset, Rows
from accel.launchers.tasks.base import WIDTH_STEP, Arrays, Task, frame
from accel.launchers.tasks.randomness import shuffled


class Labelled(Task):
    kind: str

    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        super().__init__(data, seq_len, seed)
        self.room = self._room(len(data.tokenizer.opening) + len(data.tokenizer.closing))
        lengths = np.concatenate([rows.lengths for rows in self.parts.values()])
        if cut := np.count_nonzero(lengths > self.room):
            self.notes.append(f"{cut:,} of {len(lengths):,} {self.kind} rows are cut to --seq-len {seq_len}.")

    @property
    @abstractmethod
    def parts(self) -> dict[str, Rows]: ...

    def size(self, part: str) -> int:
        return len(self.parts[part])

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        table, tokenizer = self.parts[part], self.data.tokenizer
        chosen = shuffled(numbers, len(table), self.seed) if part == "train" else numbers
        lengths = np.minimum(table.lengths[chosen], self.room)
        special = self.seq_len - self.room
        width = min(self.seq_len, -(-max(1, lengths.max() + special) // WIDTH_STEP) * WIDTH_STEP)
        body = table.tokens.take(table.starts[chosen, None] + np.arange(width - special))
        rows = frame(body, lengths, tokenizer.opening, tokenizer.closing, tokenizer.pad_id)
        return rows | {"labels": table.targets[chosen]}


class Classify(Labelled):
    kind = "labelled"

    @property
    def parts(self) -> dict[str, Rows]:
        return self.data.classes

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        """The accuracy of always answering this part's most common class."""
        return {"majority": float(np.bincount(self.parts[part].targets).max() / self.size(part))}


class Regress(Labelled):
    kind = "scored"

    @property
    def parts(self) -> dict[str, Rows]:
        return self.data.scores

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        """The error of always answering the training part's median."""
        guess = np.median(self.parts["train"].targets)
        return {"baseline_mae": float(np.abs(self.parts[part].targets - guess).mean(dtype=np.float64))}
