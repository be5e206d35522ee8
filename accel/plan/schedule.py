"""The one definition of the learning rate at each update."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Schedule:
    lr: float
    kind: str = "constant"
    warmup: int = 0
    steps: int | None = None
    min_lr: float = 0.0

    def learning_rate(self, update: int) -> float:
        """For an update, counted from 1. It peaks at `warmup` and reaches `min_lr` after `steps`."""
        if update <= self.warmup:
            return self.lr * update / self.warmup
        if self.kind == "constant" or self.steps is None:
            return self.lr
        progress = min(1.0, (update - 1 - self.warmup) / max(1, self.steps - self.warmup))
        remaining = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.min_lr + (self.lr - self.min_lr) * remaining

    @property
    def is_flat(self) -> bool:
        return type(self) is Schedule and self.kind == "constant" and not self.warmup

    def group_learning_rate(self, peak: float, update: int) -> float:
        """For a parameter group that has a peak of its own. It ends at the same `min_lr`."""
        if self.is_flat:
            return peak
        own = self if peak == self.lr else replace(self, lr=peak, min_lr=min(self.min_lr, peak))
        return own.learning_rate(update)
