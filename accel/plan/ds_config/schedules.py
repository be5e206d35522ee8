"""DeepSpeed's schedulers, with the same learning rate at every update.

DeepSpeed steps its scheduler after each update and starts it at -1, so update 1 sees position -1.
"""

import math
from dataclasses import dataclass

from accel.plan.schedule import Schedule


@dataclass(frozen=True)
class WarmupLR(Schedule):
    """WarmupLR, and WarmupDecayLR where `kind` is linear. It starts and ends at `min_lr`."""

    warmup_type: str = "log"

    def learning_rate(self, update: int) -> float:
        position = update - 2
        share = self._warm_share(position)
        if share is None and self.kind == "linear" and self.steps is not None:
            share = min(1.0, max(0.0, (self.steps - position) / max(1, self.steps - self._length)))
        return self.min_lr + (self.lr - self.min_lr) * (1.0 if share is None else share)

    @property
    def _length(self) -> int:
        # DeepSpeed rejects a warm-up of 0, which "auto" can give. Here it means none.
        return max(2, self.warmup) if self.warmup else 0

    def _warm_share(self, position: int) -> float | None:
        """How far the warm-up has come, or None after it."""
        if not self.warmup or position >= self._length:
            return None
        if position < 0:
            return 0.0
        return (
            math.log(position + 1) / math.log(self._length)
            if self.warmup_type == "log"
            else position / self._length
        )


@dataclass(frozen=True)
class WarmupCosineLR(WarmupLR):
    warmup_min_ratio: float = 0.0

    def group_learning_rate(self, peak: float, update: int) -> float:
        # Its last learning rate is a ratio of the peak.
        return self.learning_rate(update) * (1 if peak == self.lr or not self.lr else peak / self.lr)

    def learning_rate(self, update: int) -> float:
        position = update - 2
        share = self._warm_share(position)
        if share is not None:
            return (
                0.0
                if position < 0
                else self.lr * (self.warmup_min_ratio + share * (1 - self.warmup_min_ratio))
            )
        progress = min(1.0, (position - self._length + 1) / max(1, (self.steps or 0) - self._length))
        return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class OneCycle(Schedule):
    decay_lr_rate: float = 0.0
    cycle_first_step_size: int = 2000
    cycle_second_step_size: int | None = None
    cycle_first_stair_count: int = 0
    cycle_second_stair_count: int | None = None
    decay_step_size: int = 0

    def learning_rate(self, update: int) -> float:
        done, rise = update - 1, self.cycle_first_step_size
        fall = rise if self.cycle_second_step_size is None else self.cycle_second_step_size
        if done >= rise + fall:
            intervals = (done - rise - fall) / self.decay_step_size if self.decay_step_size else 0
            return self.min_lr / (1 + self.decay_lr_rate * intervals)
        height, length = (done, rise) if done <= rise else (rise + fall - done, fall)
        stairs = self.cycle_first_stair_count
        if done > rise and self.cycle_second_stair_count is not None:
            stairs = self.cycle_second_stair_count
        share = height * stairs // length / stairs if stairs else height / length
        return self.min_lr + (self.lr - self.min_lr) * share


@dataclass(frozen=True)
class LRRangeTest(Schedule):
    lr_range_test_step_size: int = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def learning_rate(self, update: int) -> float:
        intervals = (update - 1) / self.lr_range_test_step_size
        if self.lr_range_test_staircase:
            intervals = math.floor(intervals)
        return self.lr * (1 + self.lr_range_test_step_rate * intervals)


SCHEDULES: dict[str, type[Schedule]] = {
    "WarmupLR": WarmupLR,
    "WarmupDecayLR": WarmupLR,
    "WarmupCosineLR": WarmupCosineLR,
    "OneCycle": OneCycle,
    "LRRangeTest": LRRangeTest,
}
