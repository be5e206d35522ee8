"""The fp16 loss scale."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.plan.settings import Settings

_LARGEST_SCALE = 2.0**64


class _Probe(torch.optim.Optimizer):
    """An optimizer of one number, which records whether a gradient scaler let it step."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.zeros(1, device=device)
        self.stepped = False
        super().__init__([self.value], {})

    def step(self, closure: Any = None) -> Any:
        self.stepped = True


class LossScaler:
    """The backend's scaler scales the loss and says whether the hardware overflowed.

    When the scale moves is decided here, so that it moves alike on every backend and engine.
    """

    def __init__(self, hw: Accelerator, settings: Settings) -> None:
        self._settings = settings
        self._hw = hw
        self._probe = _Probe(hw.device)
        self._restart(settings.loss_scale or settings.initial_loss_scale, good_steps=0, overflows=0)

    def _restart(self, scale: float, good_steps: int, overflows: int) -> None:
        self.scale = float(scale)
        self._good_steps = good_steps
        self._overflows = overflows
        self._backend = self._hw.grad_scaler(init_scale=self.scale)
        self._begin_step()

    def _begin_step(self) -> None:
        # Scaling starts a scaler and clears its overflow flag, and a pipeline's early stages scale no loss.
        self._backend.scale(self._probe.value)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self._backend.scale(loss)

    def overflowed(self, squared_norm: Tensor) -> bool:
        """Whether the backward passes since the last `update` overflowed on this rank."""
        self._probe.value.grad = squared_norm.detach().reshape(1).to(self._probe.value.device, copy=True)
        self._probe.stepped = False
        self._backend.step(self._probe)
        return not self._probe.stepped

    def update(self, overflowed: bool) -> None:
        settings = self._settings
        if overflowed and not settings.loss_scale:
            self._good_steps = 0
            self._overflows += 1
            if self._overflows >= settings.loss_scale_hysteresis:
                self.scale = max(self.scale / 2, settings.min_loss_scale)
        elif not settings.loss_scale:
            self._good_steps += 1
            if self._good_steps >= settings.loss_scale_window:
                self._good_steps = self._overflows = 0
                self.scale = min(self.scale * 2, _LARGEST_SCALE)
        self._backend.update(float(self.scale))
        self._begin_step()

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps, "overflows": self._overflows}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._restart(self._settings.loss_scale or state["scale"], state["good_steps"], state["overflows"])
