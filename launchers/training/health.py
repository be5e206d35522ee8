"""What a run's metrics say of its weights: which step was best, which was last sound, and when to give up."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

from accel.plan.settings import Settings

PATIENCE = 10  # steps
# The training loss is judged by the median of this many steps, once there are a few.
_WINDOW, _LEAST = 20, 5


class Health:
    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        # The latest step whose weights went on to give an ordinary loss.
        self.sound = 0
        self.updated = False
        self._validation: dict[int, float] = {}
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._first = math.inf
        self._lowest = {"training": math.inf, "validation": math.inf}
        self._rising: set[str] = set()
        for row in rows:
            self.observe(row)

    def observe(self, row: Mapping[str, Any]) -> list[str]:
        """Take in a step's line, and return the warnings that it calls for."""
        step, warnings = row["step"], []
        self.updated |= not row.get("skipped")
        # A step's loss is that of the weights before it.
        if math.isfinite(loss := _number(row["loss"])):
            if not self._recent:
                # For a run that rises from its start. One batch is a noisy measure, so allow it more.
                self._first, self._lowest["training"] = loss, 2 * abs(loss) + 1
            self.vouch(step - 1, loss)
            self._recent.append(loss)
            if len(self._recent) >= _LEAST:
                warnings += self._judge("training", median(self._recent), step)
        if "val_loss" in row:
            warnings += self._judge("validation", loss := _number(row["val_loss"]), step)
            if math.isfinite(loss):
                self._validation[step] = loss
                self.sound = self.sound if self._rising else step
        return warnings

    def vouch(self, step: int, loss: float) -> None:
        """Take in a training loss of the weights after `step`."""
        if math.isfinite(loss) and not _far_above(loss, self._lowest["training"]):
            self.sound = max(self.sound, step)

    def validation_loss(self, step: int | None) -> float:
        return self._validation.get(step or 0, math.inf)

    def best(self, steps: Iterable[int]) -> int | None:
        """Of these, the step with the lowest validation loss."""
        return min(
            sorted(self._validation.keys() & steps, reverse=True), key=self.validation_loss, default=None
        )

    def _judge(self, part: str, loss: float, step: int) -> list[str]:
        """One warning for each rise."""
        lowest = self._lowest[part] = min(self._lowest[part], loss)
        if not _far_above(loss, lowest):
            self._rising.discard(part)
        elif part not in self._rising:
            self._rising.add(part)
            lowest = min(lowest, self._first) if part == "training" else lowest
            return [
                f"The run may be diverging: by step {step}, the {part} loss has risen from {lowest:.4g} to "
                f"{loss:.4g}. A lower --lr, --warmup or --clip 1 may help."
            ]
        return []


class Fuse:
    """Counts the steps in a row that cannot have taught the model anything."""

    def __init__(self, settings: Settings) -> None:
        # A dynamic scale waits for this many overflows before it falls.
        self._skips_allowed = PATIENCE + settings.loss_scale_hysteresis - 1
        self._not_finite = self._skipped = 0
        self._scale: float | None = None

    def blown(self, row: Mapping[str, Any]) -> str | None:
        """Why the run must stop at this step, if it must."""
        self._not_finite = self._not_finite + 1 if has_diverged(row) else 0
        if self._not_finite >= PATIENCE:
            return not_finite(row["step"], f"for {PATIENCE} steps")
        earlier = self._skipped if row.get("loss_scale") == self._scale else 0
        self._skipped, self._scale = earlier + 1 if row.get("skipped") else 0, row.get("loss_scale")
        return (
            all_skipped(row, f"The last {self._skipped} steps")
            if self._skipped >= self._skips_allowed
            else None
        )


def has_diverged(row: Mapping[str, Any]) -> bool:
    """A skipped step's gradients never reached the weights."""
    return not math.isfinite(row["loss"]) or not (row.get("skipped") or math.isfinite(row["grad_norm"]))


def not_finite(step: int, how_long: str) -> str:
    return (
        f"The loss or its gradient has been NaN or infinite {how_long}, up to step {step}, so the run "
        "stopped. Lower --lr, add --warmup or --clip 1, or use --precision fp32."
    )


def all_skipped(row: Mapping[str, Any], which: str) -> str:
    scale = row.get("loss_scale")
    fix = "Drop --loss-scale, lower --initial-loss-scale or --min-loss-scale" if scale else "Lower --lr"
    return (
        f"{which} were all skipped, up to step {row['step']}: their gradients overflowed"
        f"{f' at loss scale {scale:g}' if scale else ''}, so nothing is learnt. "
        f"{fix}, or use --precision fp32."
    )


def _number(value: Any) -> float:
    """metrics.jsonl has null for NaN."""
    return value if isinstance(value, int | float) and not math.isnan(value) else math.inf


def _far_above(loss: float, lowest: float) -> bool:
    """By half, and by more than the noise of a loss near zero."""
    return loss > lowest + max(1, abs(lowest) / 2)
