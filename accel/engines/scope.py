"""What surrounds a forward pass: autocast, and random streams that depend only on the step."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from accel.backends import get_accelerator
from accel.backends.base import Accelerator
from accel.data.randomness import derive_seed, host_state_kept, seed_host
from accel.engines.forwards import Forward, in_backward, wrap_forward
from accel.plan.settings import Settings
from accel.precision import compute_format


class ForwardScope:
    """It also surrounds the model's own `forward`, for scripts that call it from their own loop."""

    def __init__(self, engine: Any, settings: Settings, salt: int | None) -> None:
        """Models with another `salt` draw other dropout masks under the same seed."""
        self.salt = salt
        self._engine: weakref.ref[Any] | None = weakref.ref(engine)
        self._backend, self._seed = settings.backend, settings.seed
        self._format = compute_format(settings.precision)
        # The ranks of a tensor group draw the same masks.
        self._stream = engine.rank // settings.tensor_parallel
        self._stage = self._stream % settings.pipeline
        self._stage_seed: int | None = None
        self.is_open = False
        self.start_step(0)
        vars(engine.model)["_accel_scope"] = self
        wrap_forward(engine.model, _scoped)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model belongs to no engine.
        return {**vars(self), "_engine": None, "is_open": False}

    @property
    def engine(self) -> Any:
        return self._engine and self._engine()

    def start_step(self, step: int, passes: int = 0) -> None:
        self._step, self.passes = step, passes

    @contextmanager
    def running(self, seeded: bool, label: object = None) -> Iterator[None]:
        """`label` tells this pass from the step's others. By default they are counted."""
        hw = get_accelerator(self._backend)
        engine = None if in_backward() else self.engine
        if seeded and label is None:
            # A recomputation repeats the last pass's draws.
            self.passes += 0 if in_backward() else 1
            label = self.passes
        if engine:
            engine._before_forward()
        was_open, self.is_open = self.is_open, True
        try:
            with self._seeded(hw, label) if seeded else nullcontext(), hw.autocast(self._format):
                yield
        finally:
            self.is_open, self._stage_seed = was_open, None
        if engine:
            engine._after_forward()

    @contextmanager
    def _seeded(self, hw: Accelerator, label: object) -> Iterator[None]:
        def seed_of(stream: int) -> int:
            salt = () if self.salt is None else (self.salt,)
            return derive_seed(self._seed, self._step, label, stream, *salt)

        # The script's own streams go on untouched: they may be drawing the same batches on every rank.
        device_state = hw.get_rng_state()
        try:
            with host_state_kept():
                # All stages run the loss function, and must draw alike until it calls the model.
                seed = seed_of(self._stream - self._stage)
                self._stage_seed = seed_of(self._stream) if self._stage else None
                seed_host(seed ^ 0xFFFF)
                hw.seed_device(seed)
                yield
        finally:
            hw.set_rng_state(device_state)

    def call(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.is_open:
            if self._stage_seed is not None:
                get_accelerator(self._backend).seed_device(self._stage_seed)
            return forward(*args, **kwargs)
        with self.running(model.training and torch.is_grad_enabled()):
            output = forward(*args, **kwargs)
        # The caller's loss runs outside autocast, and should not be rounded to half.
        return output if self._format == "fp32" else tree_map_only(Tensor, _widen, output)


def engine_of(model: nn.Module) -> Any:
    """The live engine that `model` was last prepared for, or None."""
    scope = vars(model).get("_accel_scope")
    return scope and scope.engine


def _scoped(model: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return vars(model)["_accel_scope"].call(model, forward, args, kwargs)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
