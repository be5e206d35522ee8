"""One BERT encoder learning from running text, classes and scores in the same batches."""

import numpy as np

from accel.launchers.data.dataset import Dataset
from accel.launchers.tasks.base import IGNORE, Arrays, Task
from accel.launchers.tasks.labelled import Classify, Regress
from accel.launchers.tasks.masked import Pretrain, SeveralTerms, most_masked


class Multitask(SeveralTerms):
    """Training rows take the sources in turn, each with epochs of its own."""

    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        super().__init__(data, seq_len, seed)
        # By the name that a source's labels have in the batch.
        self.sources: dict[str, Task] = {"labels": Pretrain(data, seq_len, seed)}
        if data.classes:
            self.sources["class_labels"] = Classify(data, seq_len, seed)
        if data.scores:
            self.sources["scores"] = Regress(data, seq_len, seed)
        self.notes += [note for source in self.sources.values() for note in source.notes]

    def size(self, part: str) -> int:
        sizes = [source.size(part) for source in self.sources.values()]
        return max(sizes) * len(sizes) if part == "train" else sum(sizes)

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        if part == "train":
            within, owners = np.divmod(numbers, len(self.sources))
        else:
            starts = np.cumsum([0, *(source.size(part) for source in self.sources.values())])
            owners = np.searchsorted(starts, numbers, "right") - 1
            within = numbers - starts[owners]
        batch = self._blank(len(numbers))
        for owner, (label_name, source) in enumerate(self.sources.items()):
            if not (own := owners == owner).any():
                continue
            rows = source.rows(part, within[own])
            rows[label_name] = rows.pop("labels")
            for name, values in rows.items():
                batch[name][(own, *map(slice, values.shape[1:]))] = values
        return batch

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        return {
            name: value
            for source in self.sources.values()
            for name, value in source.figures(part, means).items()
        }

    def _blank(self, rows: int) -> Arrays:
        shape = rows, self.seq_len
        return {
            "input_ids": np.full(shape, self.data.tokenizer.pad_id or 0, np.int64),
            "attention_mask": np.zeros(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
            "labels": np.full(shape, IGNORE, np.int64),
            "masked_positions": np.full((rows, most_masked(self.seq_len)), -1, np.int64),
            "next_sentence": np.full(rows, IGNORE, np.int64),
            "class_labels": np.full(rows, IGNORE, np.int64),
            "scores": np.full(rows, np.nan, np.float32),
        }

    def _term_counts(self, rows: Arrays) -> list[int]:
        labelled = rows["class_labels"] != IGNORE, ~np.isnan(rows["scores"])
        return [*super()._term_counts(rows), *(int(present.sum()) for present in labelled)]
