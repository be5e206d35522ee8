"""What surrounds a forward pass: autocast, and a random stream that depends only on the step."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from accel.backends import get_accelerator
from accel.plan.settings import Settings
from accel.precision import compute_format


class ForwardScope:
    """Also hooks the model, for people who call it from their own loop.

    It holds plain values only, so the model can still be copied.
    """

    def __init__(self, model: nn.Module) -> None:
        self._open: list[ExitStack | None] = []
        model.register_forward_pre_hook(self._before, prepend=True)
        model.register_forward_hook(self._after, always_call=True)

    @classmethod
    def attach(cls, model: nn.Module, settings: Settings, stream: int) -> "ForwardScope":
        """`stream` is equal on ranks that must draw the same dropout masks."""
        scope = vars(model).get("_accel_scope") or cls(model)
        vars(model)["_accel_scope"] = scope
        scope._configure(settings, stream)
        return scope

    def _configure(self, settings: Settings, stream: int) -> None:
        self._backend, self._seed, self._stream = settings.backend, settings.seed, stream
        self._format = compute_format(settings.precision)
        self.start_step(0)

    def start_step(self, step: int) -> None:
        self._step, self._passes = step, 0

    @contextmanager
    def running(self, training: bool) -> Iterator[None]:
        hw = get_accelerator(self._backend)
        # The script's own stream goes on untouched: it may be drawing the same batches on every rank.
        outer_state = hw.get_rng_state() if training else None
        if training:
            self._passes += 1
            key = repr((self._seed, self._step, self._passes, self._stream)).encode()
            hw.seed_device(int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "little"))
        self._open.append(None)
        try:
            with hw.autocast(self._format):
                yield
        finally:
            self._open.pop()
            if outer_state is not None:
                hw.set_rng_state(outer_state)

    def _before(self, model: nn.Module, args: Any) -> None:
        stack = None
        if not self._open:
            stack = ExitStack()
            stack.enter_context(self.running(model.training and torch.is_grad_enabled()))
        self._open.append(stack)

    def _after(self, model: nn.Module, args: Any, output: Any) -> Any:
        stack = self._open.pop()
        if stack is None:
            return None
        stack.close()
        # The caller's loss runs outside autocast, and should not be rounded to half.
        return None if self._format == "fp32" else tree_map_only(Tensor, _widen, output)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def cast_norm_inputs(model: nn.Module) -> None:
    """Let norm layers, which autocast leaves alone on some backends, run with half weights."""
    for module in model.modules():
        if isinstance(module, (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)) and module.weight is not None:
            module.register_forward_pre_hook(_match_weight)
        elif isinstance(module, nn.modules.batchnorm._NormBase) and module.affine:
            module.forward = partial(_with_fp32_weights, module, module.forward)


def _with_fp32_weights(module: nn.Module, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Batch norm's weights must match its running statistics, which stay fp32."""
    # An instance's own attribute hides the parameter of that name, and engines still find the parameter.
    wide = {name: weight.float() for name, weight in module.named_parameters(recurse=False)}
    vars(module).update(wide)
    try:
        return forward(input)
    finally:
        for name in wide:
            del vars(module)[name]


def _match_weight(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].to(module.weight.dtype), *args[1:]) if args else args
