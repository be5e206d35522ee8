"""Counts a script's training steps, and stops it when one too many begins."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel.rehearsal.rank import Watcher


class StepLimit:
    """Each optimizer may take `limit` steps. Until a script makes one, each backward pass is a step."""

    def __init__(self, limit: int, watcher: Watcher, stop: Callable[[], None]) -> None:
        self._limit, self._watcher, self._stop = limit, watcher, stop
        self._steps: Counter[int] = Counter()
        self._has_optimizer = self._in_backward = False

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        make_optimizer, run_backward = Optimizer.__init__, torch.autograd.backward

        @wraps(make_optimizer)
        def made(*args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            make_optimizer(*args, **kwargs)

        @wraps(run_backward)
        def backward(*args: Any, **kwargs: Any) -> None:
            # Function modes and recomputation call it again from inside.
            if self._has_optimizer or self._in_backward:
                return run_backward(*args, **kwargs)
            self._begin(self)
            self._in_backward = True
            try:
                run_backward(*args, **kwargs)
            finally:
                self._in_backward = False
            self._watcher.after_step_by_hand()
            self._end(self)

        Optimizer.__init__ = made  # type: ignore[method-assign]
        torch.autograd.backward = backward

    def _before_step(self, optimizer: Optimizer, *call: object) -> None:
        self._begin(optimizer)
        self._watcher.before_step(optimizer)

    def _after_step(self, optimizer: Optimizer, *call: object) -> None:
        self._watcher.after_step(optimizer)
        self._end(optimizer)

    def _begin(self, stepper: object) -> None:
        if self._steps[id(stepper)] >= self._limit:
            self._stop()

    def _end(self, stepper: object) -> None:
        if self._steps[id(stepper)] == max(self._steps.values(), default=0):
            self._watcher.journal.write("step")
        self._steps[id(stepper)] += 1
