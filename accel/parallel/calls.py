"""The one way in which accel puts something around a module's `forward`.

Parameters, their names and hooks stay put, a copy of the module computes with its own weights, and, unlike a
pair of hooks, a wrapper can clean up after Ctrl-C.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

Forward = Callable[..., Any]


def wrap_call(module: nn.Module, wrapper: Forward, *arguments: Any) -> None:
    """Make `module(...)` run `wrapper(module, former forward, *arguments, ...)`, unless it already does."""
    applied = getattr(module.forward, "_accel_wrappers", ())
    if wrapper not in applied:
        wrapped = partial(wrapper, module, module.forward, *arguments)
        # Transformers reads the signature of a model's forward.
        update_wrapper(wrapped, module.forward, updated=())
        vars(wrapped)["_accel_wrappers"] = (*applied, wrapper)
        vars(module)["forward"] = wrapped


def compile_forward(module: nn.Module) -> None:
    wrap_call(module, _compiled, _Compilation())


def in_backward() -> bool:
    """Whether a forward pass that runs now is a recomputation."""
    return torch._C._current_graph_task_id() != -1


class _Compilation:
    function: Forward | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The function is bound to one module, so a copy of that compiles its own.
        return _Compilation, ()


def _compiled(module: nn.Module, forward: Forward, kept: _Compilation, /, *args: Any, **kwargs: Any) -> Any:
    if kept.function is None:
        kept.function = torch.compile(forward)
    return kept.function(*args, **kwargs)
