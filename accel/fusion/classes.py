"""Giving one module a subclass of its class, so that no other model is affected.

The subclass keeps the class's name, which Transformers writes into saved configs and finds modules by.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from itertools import count
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

# Given the name and the value of a global, it returns what to use instead, or None.
Substitute = Callable[[str, Any], object]
Change = type | Substitute

_scope_numbers = count()


def change_class(module: nn.Module, change: Change) -> None:
    """Add a mixin to the module's class, or have its `forward` see substitutes for some of its globals."""
    original, changes = vars(type(module)).get("_accel_changes", (type(module), ()))
    if change not in changes:
        module.__class__ = _changed(original, (*changes, change))


def uses(module: nn.Module, substitute: Substitute) -> bool:
    """Whether the module's `forward` names a global that `substitute` has something for."""
    kind: type = type(module)
    return bool(_rebound_methods(kind, substitute))


@cache
def _changed(original: type, changes: tuple[Change, ...]) -> type:
    if not changes:
        return original

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, which leads to the original.
        return _new, (original, changes), self.__getstate__()

    base, change = _changed(original, changes[:-1]), changes[-1]
    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": reduce,
        "_accel_changes": (original, changes),
    }
    if isinstance(change, type):
        return type(original.__name__, (change, base), members)
    return type(original.__name__, (base,), members | _rebound_methods(base, change))


def _new(original: type, changes: tuple[Change, ...]) -> nn.Module:
    return object.__new__(_changed(original, changes))


@cache
def _rebound_methods(kind: type, substitute: Substitute) -> dict[str, FunctionType]:
    """Copies of `forward`, and of the methods that it names, in which the substitutes stand."""
    forward = inspect.unwrap(inspect.getattr_static(kind, "forward"))
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    methods = {name: inspect.getattr_static(kind, name, None) for name in ("forward", *names)}
    copies = {name: _rebound(method, substitute) for name, method in methods.items()}
    return {name: copy for name, copy in copies.items() if copy}


def _rebound(function: object, substitute: Substitute) -> FunctionType | None:
    if not isinstance(function, FunctionType):
        return None
    scope, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        # A decorator holds the function that it wraps in its closure.
        inner = _rebound(wrapped, substitute)
        holds = [_content(cell) is wrapped for cell in cells]
        if inner is None or not any(holds):
            return None
        cells = tuple(CellType(inner) if held else cell for cell, held in zip(cells, holds, strict=True))
        return _copy(function, scope, cells, __wrapped__=inner)
    found = {name: substitute(name, scope[name]) for name in _names(function.__code__) if name in scope}
    found = {name: value for name, value in found.items() if value is not None}
    if not found:
        return None
    # torch.compile finds a function's globals by importing the module that they name.
    holder = ModuleType(f"accel_fused_{next(_scope_numbers)}")
    vars(holder).update(scope | found | {"__name__": holder.__name__})
    sys.modules[holder.__name__] = holder
    return _copy(function, vars(holder), cells)


def _names(code: CodeType) -> list[str]:
    """Those of its lambdas and comprehensions too."""
    inner = [name for one in code.co_consts if isinstance(one, CodeType) for name in _names(one)]
    return [*code.co_names, *inner]


def _copy(
    function: FunctionType, scope: dict[str, Any], cells: tuple[CellType, ...], **attributes: object
) -> FunctionType:
    # A code object of its own, because torch.compile keeps its graphs on that.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function) | attributes)
    return copy


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
