"""Tensors that have a shape but no values yet, and the logits that a fused call returns."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel.errors import ModelError
from accel.torch_internals import plain_tensor_functions, tree_map_only

# What engines and libraries ask of every output, and which needs no values.
_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "is_floating_point"),
    *("requires_grad", "grad_fn", "is_leaf", "register_hook", "is_sparse", "is_nested", "is_meta", "hash"),
}


def name_of(func: Callable[..., Any]) -> str:
    """The name of a function, a method or a property."""
    name = getattr(func, "__name__", "")
    return getattr(func, "__self__").__name__ if name == "__get__" else name  # noqa: B009


class Placeholder(Tensor):
    """Its memory is one NaN, so code that gets round `compute` cannot go unnoticed."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with plain_tensor_functions():
            if name_of(func).strip("_") in _METADATA:
                return func(*args, **kwargs or {})
        return cls.compute(func, args, kwargs or {})

    @classmethod
    def compute(cls, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class LogitsSource:
    """Runs the call again without skipping anything, the first time that its logits are needed."""

    def __init__(self, run_again: Callable[[], Tensor], loss: Tensor) -> None:
        self._run_again = run_again
        self._logits: list[Tensor] = []
        self.needs_gradient = loss.requires_grad
        self._weights_version = _weights_version().number
        # The hook holds only this list, since the loss would otherwise keep the whole batch alive.
        self._backward_passes: list[None] = []
        if loss.requires_grad:
            passes = self._backward_passes
            loss.register_hook(lambda _: passes.append(None))

    def logits(self) -> Tensor:
        if not self._logits:
            if self._weights_version != _weights_version().number:
                raise ModelError(
                    "These logits were first read after an optimizer's step or another change of weights. A "
                    "fused model computes logits only when they are read, and the weights that gave this "
                    "loss are gone. Read them before the step, as in `logits = output.logits.detach()`, or "
                    "pass fuse=False."
                )
            with torch.set_grad_enabled(self.needs_gradient and not self._backward_passes):
                self._logits.append(self._run_again())
        return self._logits[0]


class _WeightsVersion:
    number = 0

    def __call__(self, *_: object) -> None:
        self.number += 1


@cache
def _weights_version() -> _WeightsVersion:
    """Counts optimizer steps. Engines that update flat buffers leave no trace on the parameters."""
    version = _WeightsVersion()
    register_optimizer_step_post_hook(version)
    return version


def note_new_weights() -> None:
    """For a change other than an optimizer's step, such as loading a checkpoint."""
    _weights_version()()


class UnreadLogits(Placeholder):
    """The `logits` of a fused call's output. Any use of their values gives what the unfused model gives."""

    source: LogitsSource
    widened: bool

    @classmethod
    def of(cls, source: LogitsSource, like: Tensor, widened: bool = False) -> "UnreadLogits":
        dtype = torch.float32 if widened else like.dtype
        filler = torch.full(
            (), torch.nan, dtype=dtype, device=like.device, requires_grad=source.needs_gradient
        )
        logits = _Relay.apply(filler, like.shape, source).as_subclass(cls)
        logits.source, logits.widened = source, widened
        return logits

    def values_now(self) -> Tensor:
        return self.source.logits().float() if self.widened else self.source.logits()

    @classmethod
    def compute(cls, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An engine widens every output, which is no sign that anybody reads it.
        if func is Tensor.float:
            return cls.of(args[0].source, args[0], widened=True)
        args, kwargs = tree_map_only(cls, cls.values_now, (args, kwargs))
        return func(*args, **kwargs)


class _Relay(torch.autograd.Function):
    """A custom autograd function sends its gradient to the placeholder, which passes it on to the logits."""

    @staticmethod
    def forward(ctx: Any, filler: Tensor, shape: torch.Size, source: LogitsSource) -> Tensor:
        ctx.source = source
        ctx.set_materialize_grads(False)
        return filler.clone().expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            logits = ctx.source.logits()
            logits.backward(gradient.to(logits.dtype), retain_graph=True)
        return None, None, None
