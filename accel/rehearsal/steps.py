"""Tells a watcher of each backward pass and optimizer step, and stops the script at the step limit."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel.rehearsal.rank import BackwardPass, Watcher


class StepLimit:
    """Each optimizer may take `limit` steps. Until a script makes one, each backward pass is a step."""

    def __init__(self, limit: int, watcher: Watcher, stop: Callable[[], None]) -> None:
        self._limit, self._watcher, self._stop = limit, watcher, stop
        self._steps: Counter[int] = Counter()
        self._has_optimizer = self._in_backward = False

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        make_optimizer, run_backward = Optimizer.__init__, torch.autograd._engine_run_backward

        @wraps(make_optimizer)
        def made(*args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            make_optimizer(*args, **kwargs)

        # Tensor.backward, autograd.backward and autograd.grad all come here, once for each pass.
        def backward(roots: Sequence[Tensor | GradientEdge], *args: Any, **kwargs: Any) -> object:
            run = partial(run_backward, roots, *args, **kwargs)
            accumulates = bool(kwargs.get("accumulate_grad"))
            return self._run_backward(BackwardPass(run, roots, accumulates, self._in_backward))

        Optimizer.__init__ = made  # type: ignore[method-assign]
        torch.autograd._engine_run_backward = backward  # type: ignore[assignment]

    def _run_backward(self, backward: BackwardPass) -> object:
        is_step = backward.accumulates and not backward.is_nested and not self._has_optimizer
        if is_step:
            self._begin(self)
        self._in_backward = True
        try:
            result = self._watcher.run_backward(backward)
        finally:
            self._in_backward = backward.is_nested
        if is_step:
            self._watcher.after_manual_step()
            self._end(self)
        return result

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
