"""What surrounds a forward pass: autocast, and random streams that depend only on the step."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from accel.backends import get_accelerator
from accel.backends.base import Accelerator
from accel.backends.kernel_checks import kernels_enabled
from accel.data.loader import current_balance
from accel.data.randomness import derive_seed, get_host_state, seed_host, set_host_state
from accel.errors import AccelError, DataError
from accel.parallel.calls import Call, in_backward, wrap_call

if TYPE_CHECKING:
    from accel.engines.base import Engine

_EMPTY_BATCH = (
    "The model failed on a batch of no rows, which this rank got because the loader's batch has fewer rows "
    "than there are ranks. Use train_step and eval_step, which allow for that, or the DataLoader's drop_last."
)


class ForwardScope:
    """It also surrounds each call of the model, for scripts that call it from their own loop."""

    def __init__(self, engine: "Engine", salt: int | None) -> None:
        """Models with another `salt` draw other dropout masks under the same seed."""
        self.salt = salt
        self._engine: weakref.ref[Engine] | None = weakref.ref(engine)
        settings, mesh = engine.plan.settings, engine._mesh
        self._backend, self._seed, self._precision = settings.backend, settings.seed, engine._precision
        self._kernels = settings.kernels
        # The ranks of a tensor group draw the same masks.
        self._stream, self._stage = mesh.data_rank * mesh.shape.pipeline + mesh.stage, mesh.stage
        self._stage_seed: int | None = None
        self.is_open = False
        self.start_step(0)
        vars(engine.model)["_accel_scope"] = self
        wrap_call(engine.model, _scoped)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model belongs to no engine.
        return {**vars(self), "_engine": None, "is_open": False}

    @property
    def engine(self) -> "Engine | None":
        return self._engine() if self._engine else None

    def start_step(self, step: int, passes: int = 0) -> None:
        self._step, self.passes = step, passes

    @contextmanager
    def running(self, seeded: bool, label: object = None) -> Iterator[None]:
        """`label` tells this pass from the step's others. By default they are counted."""
        recomputing = in_backward()
        engine = None if recomputing else self.engine
        hw = engine.hw if engine else get_accelerator(self._backend)
        if seeded and label is None:
            # A recomputation repeats the last pass's draws.
            self.passes += not recomputing
            label = self.passes
        if engine:
            engine._before_forward()
        # The script's own streams go on untouched: they may be drawing the same batches on every rank.
        host_state = get_host_state() if seeded else None
        device_state = hw.get_rng_state() if seeded and hw.device_type != "cpu" else None
        was_open, self.is_open = self.is_open, True
        try:
            if seeded:
                self._seed_pass(hw, label)
            with hw.autocast(self._precision.format), kernels_enabled(self._kernels):
                yield
        finally:
            self.is_open, self._stage_seed = was_open, None
            if host_state is not None:
                set_host_state(host_state)
            if device_state is not None:
                hw.set_rng_state(device_state)
        if engine:
            engine._after_forward()

    def _seed_pass(self, hw: Accelerator, label: object) -> None:
        step, salt = (self._seed, self._step, label), () if self.salt is None else (self.salt,)
        # All stages run the loss function, and must draw alike until it calls the model.
        seed = derive_seed(*step, self._stream - self._stage, *salt)
        self._stage_seed = derive_seed(*step, self._stream, *salt) if self._stage else None
        seed_host(seed ^ 0xFFFF)
        hw.seed_device(seed)

    def call(self, model: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        if self.is_open:
            if self._stage_seed is not None:
                get_accelerator(self._backend).seed_device(self._stage_seed)
            return call(*args, **kwargs)
        try:
            with self.running(model.training and torch.is_grad_enabled()):
                output = call(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError) as error:
            if current_balance() or isinstance(error, AccelError):
                raise
            raise DataError(_EMPTY_BATCH) from error
        if not torch.is_grad_enabled() and (engine := self.engine):
            engine._release_weights()
        return self._precision.widen(output)


def engine_of(model: nn.Module) -> "Engine | None":
    """The live engine that `model` was last prepared for, or None."""
    scope = vars(model).get("_accel_scope")
    return scope and scope.engine


def _scoped(model: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return vars(model)["_accel_scope"].call(model, call, args, kwargs)
