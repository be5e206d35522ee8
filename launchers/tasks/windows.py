"""Cutting running text into rows."""

import numpy as np

from accel.errors import DataError
from accel.launchers.data.dataset import Dataset
from accel.launchers.tasks.randomness import below, shuffled


class Windows:
    """Windows of `length` tokens, each needing `lookahead` more after it."""

    def __init__(self, data: Dataset, length: int, seed: int, lookahead: int = 0, shortest: int = 1) -> None:
        self.length, self.seed, self.shortest = length, seed, shortest
        self.usable = {part: max(0, len(tokens) - lookahead) for part, tokens in data.text.items()}
        if self.usable["train"] < length:
            raise DataError(
                f"{data.name} is too short: its training part has {len(data.text['train']):,} tokens, and "
                f"one row takes {length + lookahead:,}. Give more text, or a smaller --seq-len."
            )

    def count(self, part: str) -> int:
        if part == "train":
            # Nearly a whole window is kept spare, so that an epoch can start at any offset.
            return max(1, (self.usable[part] + 1) // self.length - 1)
        return (self.usable[part] - self.shortest + self.length) // self.length

    def spans(self, part: str, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Starts and lengths. Only the last window of a held-out part can be short."""
        if part == "train":
            count = self.count(part)
            offsets = below(
                self.usable[part] - count * self.length + 1, self.seed, "offset", numbers // count
            )
            starts = shuffled(numbers, count, self.seed) * self.length + offsets
        else:
            starts = numbers * self.length
        return starts, np.minimum(self.length, self.usable[part] - starts)
