"""What every task shares: rows by number in, a dict of host tensors out."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from accel.errors import SettingsError
from accel.launchers.data.dataset import Dataset

if TYPE_CHECKING:
    from accel.engines.base import Engine

IGNORE = -100
WIDTH_STEP = 8  # of padded rows: few distinct shapes, for compilers and tensor cores
Batch = dict[str, torch.Tensor]
Arrays = dict[str, np.ndarray]
Numbers = range | np.ndarray
LossFunction = Callable[[torch.nn.Module, Batch], dict[str, torch.Tensor]]
Watch = Callable[[int], None]


def _unwatched(done: int) -> None:
    pass


class Task(ABC):
    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        self.data, self.seq_len, self.seed = data, seq_len, seed
        self.notes: list[str] = []
        self.call_model: LossFunction | None = None

    @abstractmethod
    def size(self, part: str) -> int:
        """Rows in one pass over a part."""

    @abstractmethod
    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        """Training rows are an endless shuffled stream; the other parts' are in file order."""

    @abstractmethod
    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        """What to report besides the model's own means."""

    @property
    def epoch_rows(self) -> int:
        return self.size("train")

    def train_batch(self, position: int, rows: int) -> Batch:
        """The global batch that follows `position` consumed rows."""
        return _tensors(self._weigh(self.rows("train", np.arange(position, position + rows))))

    def eval_batches(self, part: str, rows: int) -> Iterator[Batch]:
        return self.batches(part, range(self.size(part)), rows)

    def batches(self, part: str, numbers: Numbers, rows: int, watch: Watch = _unwatched) -> Iterator[Batch]:
        """These rows, `rows` at a time, weighted as one batch. `watch` hears how many have been used."""
        return map(_tensors, self._in_batches(part, numbers, rows, watch))

    def loss_fn(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        return self.call_model(model, batch) if self.call_model else model(**batch)

    def count(self, batch: Batch) -> int:
        """How many items the loss is a mean over."""
        return len(batch["input_ids"])

    def tokens(self, batch: Batch) -> int:
        return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()

    def evaluate(
        self, engine: "Engine", part: str, rows: int, most: int = 0, watch: Watch = _unwatched
    ) -> dict[str, float]:
        """Figures over a part, or `most` rows spread over it, the same for any `rows` and any ranks."""
        sums: dict[str, float] = defaultdict(float)
        total, size = 0.0, self.size(part)
        numbers = np.arange(most) * size // most if 0 < most < size else range(size)
        for batch in self.batches(part, numbers, rows, watch):
            means, count = engine.eval_step(engine.shard(batch), self.loss_fn, count=self.count)
            total += float(count)
            for name, mean in means.items():
                sums[name] += float(mean) * float(count)
        if not total:
            return {}
        means = {name: value / total for name, value in sums.items()}
        return means | self.figures(part, means)

    def _in_batches(self, part: str, numbers: Numbers, rows: int, watch: Watch) -> Iterator[Arrays]:
        for start in range(0, len(numbers), rows):
            watch(start)
            yield self.rows(part, np.asarray(numbers[start : start + rows]))

    def _weigh(self, rows: Arrays) -> Arrays:
        return rows

    def _seed_of(self, part: str) -> int:
        """Held-out rows do not depend on --seed, so that runs can be compared."""
        return self.seed if part == "train" else 0

    def _room(self, special_tokens: int, least: int = 1) -> int:
        if self.seq_len < special_tokens + least:
            raise SettingsError(
                f"--seq-len {self.seq_len} leaves no room for text beside {special_tokens} special tokens. "
                f"Use {special_tokens + least} or more."
            )
        return self.seq_len - special_tokens


def frame(
    body: np.ndarray, lengths: np.ndarray, opening: Sequence[int], closing: Sequence[int], pad: int | None
) -> Arrays:
    """Each row's first `lengths` ids between the special tokens, padded on the right."""
    ids = np.empty((len(body), len(opening) + body.shape[1] + len(closing)), np.int64)
    ids[:, : len(opening)] = opening
    ids[:, len(opening) : len(opening) + body.shape[1]] = body
    for place, token in enumerate(closing, len(opening)):
        ids[np.arange(len(ids)), lengths + place] = token
    real = np.arange(ids.shape[1]) < (lengths + len(opening) + len(closing))[:, None]
    return {"input_ids": np.where(real, ids, pad or 0), "attention_mask": real.astype(np.int64)}


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def _tensors(rows: dict[str, Any]) -> Batch:
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in rows.items()}
