"""What one step did."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accel.engines.optimizers.verdict import Verdict


@dataclass(frozen=True)
class StepReport:
    """Reading `skipped` may wait for the device to finish that step."""

    # The first parameter group's learning rate.
    lr: float
    # Before clipping. None where nothing needed it: no clipping, no loss scale and nobody watching.
    grad_norm: Tensor | None
    # Whether the weights, the optimizer and the schedule were left as they were.
    skipped: bool
    loss_scale: float | None

    @classmethod
    def of(cls, lr: float, norm: Tensor | None, verdict: Verdict, scale: float | None) -> "StepReport":
        """Leaves `skipped` unset until it is read."""
        report = object.__new__(cls)
        vars(report).update(lr=lr, grad_norm=norm, loss_scale=scale, _verdict=verdict)
        return report

    @property
    def verdict(self) -> Verdict:
        return vars(self).get("_verdict") or Verdict(self.skipped)

    def __getattr__(self, name: str) -> Any:
        if name != "skipped" or "_verdict" not in vars(self):
            raise AttributeError(f"StepReport has no attribute {name!r}")
        return self.verdict.wait()
