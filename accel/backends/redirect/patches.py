"""Changes to torch that can be undone, and that torch's own code does not see."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from types import FrameType, ModuleType
from typing import Any

# These ask about CUDA to learn what the machine really has, and would go wrong if told otherwise.
_NOT_REDIRECTED = frozenset({"torch", "torch_npu", "accel", "deepspeed", "triton", "functorch"})
_ABSENT = object()


def is_script(module_name: object) -> bool:
    """Whether code in this module sees the redirection."""
    # torch.set_default_device works on the script's behalf.
    return module_name == "torch.utils._device" or str(module_name).partition(".")[0] not in _NOT_REDIRECTED


def called_by_script(frame: FrameType) -> bool:
    return is_script(frame.f_globals.get("__name__"))


class Uses(Counter[str]):
    """How often each kind of call was redirected."""

    listener: Callable[[str], None] | None = None

    def __setitem__(self, what: str, count: int) -> None:
        super().__setitem__(what, count)
        if self.listener:
            self.listener(what)


class Patches:
    def __init__(self) -> None:
        self.uses = Uses()
        self._undo = ExitStack()
        self._swaps: list[tuple[object, object]] = []

    def on_undo(self, action: Callable[..., object], *args: object) -> None:
        self._undo.callback(action, *args)

    def undo(self) -> None:
        self._undo.close()

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, for every caller."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.on_undo(delattr, owner, name)
        else:
            self.on_undo(setattr, owner, name, before)

    def overlay(self, module: ModuleType, replacements: Mapping[str, Any], counted: bool = True) -> None:
        """Show scripts these attributes of `module`. Each call of a `counted` function is listed."""
        properties = {}
        for name, value in replacements.items():
            if name in vars(module):
                if counted and inspect.isroutine(value):
                    value = self._counting(f"{module.__name__}.{name}", value)
                if inspect.isclass(vars(module)[name]) and inspect.isroutine(value):
                    value = _class_calling(value, vars(module)[name])
                properties[name] = _depending_on_caller(name, value)
                self._swaps.append((vars(module)[name], value))
        self.on_undo(setattr, module, "__class__", type(module))
        module.__class__ = type("RedirectedModule", (type(module),), properties)

    def rebind_imported_names(self) -> None:
        """Reach what `from torch.cuda import ...` bound before the redirection, and put it back after."""
        _rebind({id(original): replacement for original, replacement in self._swaps})
        self.on_undo(_rebind, {id(replacement): original for original, replacement in self._swaps})

    def _counting(self, what: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def counted(*args: Any, **options: Any) -> Any:
            self.uses[what] += 1
            return function(*args, **options)

        return counted


def _class_calling(function: Callable[..., Any], original: type) -> type:
    """Libraries name torch's classes in annotations and isinstance, where a function will not do."""

    class Calling(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            return function(*args, **options)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

    return Calling(original.__name__, (), {})


def _depending_on_caller(name: str, replacement: object) -> property:
    shown = replacement

    def get(module: ModuleType) -> object:
        return shown if called_by_script(sys._getframe(1)) else vars(module)[name]

    def assign(module: ModuleType, value: object) -> None:
        nonlocal shown
        if not called_by_script(sys._getframe(1)):
            vars(module)[name] = value
        else:
            # A script that patches the name gets its own value, and ours again when it puts torch's back.
            shown = replacement if value is vars(module)[name] else value

    return property(get, assign)


def _rebind(by_id: Mapping[int, object]) -> None:
    for name, module in list(sys.modules.items()):
        if is_script(name) and issubclass(type(module), ModuleType):
            # Lazy modules load themselves on any ordinary attribute access.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update(
                {key: by_id[id(value)] for key, value in namespace.items() if id(value) in by_id}
            )
