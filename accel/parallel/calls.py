"""Changing how a module is called, while its `forward` stays the one that its class shows.

Parameters, their names and hooks stay as they are, and a copy of the module computes with its own weights.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from accel import torch_internals

Call = Callable[..., Any]


def wrap_call(module: nn.Module, wrapper: Call, *arguments: Any) -> None:
    """Make `module(...)` run `wrapper(module, former call, *arguments, ...)`, unless it already does.

    The former call includes the module's hooks. A pair of hooks would not do for a context such as autocast,
    because torch skips the second one after Ctrl-C.
    """
    applied = vars(module).get("_accel_wrappers", ())
    if wrapper not in applied:
        torch_internals.surround_call(module, lambda call: partial(wrapper, module, call, *arguments))
        vars(module)["_accel_wrappers"] = (*applied, wrapper)


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling the module is the same as calling its class's `forward`."""
    own = vars(module)
    return not ("forward" in own or "_accel_wrappers" in own or torch_internals.has_hooks(module))


def extend_class(module: nn.Module, mixin: type) -> None:
    """Make the module an instance of a subclass that also has `mixin`, as torch's `fully_shard` does."""
    if not isinstance(module, mixin):
        base: type = type(module)
        module.__class__ = _extended(base, mixin)


@cache
def _extended(base: type, mixin: type) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, and this one has none in any module.
        return _new_extended, (base, mixin), self.__getstate__()

    return type(base.__name__, (mixin, base), {"__reduce_ex__": reduce})


def _new_extended(base: type, mixin: type) -> nn.Module:
    return object.__new__(_extended(base, mixin))


def compile_calls(module: nn.Module, wrap: Call = wrap_call) -> None:
    wrap(module, _compiled, _Compilation())


class _Compilation:
    function: Call | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The function is bound to one module, so a copy of that compiles its own.
        return _Compilation, ()


def _compiled(module: nn.Module, call: Call, kept: _Compilation, /, *args: Any, **kwargs: Any) -> Any:
    if kept.function is None:
        kept.function = torch.compile(call)
    return kept.function(*args, **kwargs)


def in_backward() -> bool:
    """Whether a forward pass that runs now is a recomputation."""
    return torch_internals.current_backward_pass() != -1
