"""Puts a simulator in place as torch is imported, so that scripts and libraries find a card by themselves."""

import atexit
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from accel.backends import selection
from accel.backends.selection import SIMULATORS, NoSuchHardware
from accel.errors import BackendError
from accel.simulators.imports import AfterImport

_CHILD_HOOK = str(Path(__file__).with_name("child_process"))

_hooks: list[AfterImport] = []
# The arguments of the `load_with_torch` that those hooks serve.
_awaited: tuple[str, bool] | None = None
_prepared: str | None = None
_installed: str | None = None


def driver(name: str) -> ModuleType:
    """A driver has `set_up` and `fetched_torch`, `prepare` for before torch, and `install` for after."""
    return import_module(f"accel.simulators.{SIMULATORS[name]}")


def load(name: str, whole_process: bool = False) -> None:
    """Load a simulator now. `whole_process` says that nothing here will run on another backend."""
    whole_process |= _awaited == (name, True)
    cancel()
    _prepare(name, whole_process)
    import_module("torch")
    _install(name)


def load_with_torch(name: str | None, whole_process: bool = True) -> None:
    """Load this simulator, if any, once something imports torch. Commands that need none stay quick."""
    global _awaited
    cancel()
    if name is None:
        return
    if "torch" in sys.modules:
        _or_warn(name, lambda: load(name, whole_process))
        return

    def prepare() -> None:
        _or_warn(name, lambda: _prepare(name, whole_process))

    def install() -> None:
        # A vendor's package imports torch before it has defined anything itself.
        waiting = [hook for hook in _hooks if hook.is_loading]
        if _prepared and not waiting:
            cancel()
            _or_warn(name, lambda: _install(name))

    _awaited = name, whole_process
    _hooks.extend(AfterImport(package, install, prepare) for package in ("torch", "torch_npu"))


def load_for_script(name: str) -> None:
    load_with_torch(name)
    stay_quiet_at_exit()
    atexit.register(_warn_if_unused)


def load_for_command(backend: str | None) -> None:
    """accel's own commands may name another backend than the environment does, and many need no device."""
    stay_quiet_at_exit()
    if "torch" not in sys.modules:
        load_with_torch(selection.selected_simulator(backend))


def cancel() -> None:
    """Undo `load_with_torch`, in a process that only starts others."""
    global _awaited
    _awaited = None
    while _hooks:
        _hooks.pop().cancel()


def load_in_child_processes() -> None:
    """For scripts that start ranks of their own, as Lightning does, which would not import accel."""
    paths = [_CHILD_HOOK, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


def stay_quiet_at_exit() -> None:
    """For a process that has no reason to use the device."""
    atexit.unregister(_warn_if_unused)


def device_was_used() -> bool:
    card = sys.modules.get("accel.simulators.card")
    return bool(card and card.CARD.operators)


def _warn_if_unused() -> None:
    # After an error, the error is the news.
    if _installed and not device_was_used() and not hasattr(sys, "last_value"):
        print(
            f"accel: no operator ran on the device of {_installed} in this process, so nothing was rehearsed "
            f"here. Move the model and its data to {SIMULATORS[_installed]!r}.",
            file=sys.stderr,
        )


def _prepare(name: str, whole_process: bool) -> None:
    global _prepared
    if _prepared not in (None, name):
        raise NoSuchHardware(
            f"torch allows a process one kind of accelerator, and this one has loaded {_prepared}. "
            f"Run {name} in a process of its own"
        )
    driver(name).prepare(whole_process)
    _prepared = name


def _install(name: str) -> None:
    global _installed
    driver(name).install()
    _installed = name
    selection.mark_simulated(name)


def _or_warn(name: str, action: Callable[[], None]) -> None:
    """An import must not fail for this. Asking for the backend raises the same error."""
    try:
        action()
    except BackendError as error:
        cancel()
        warnings.warn(f"{name} is not loaded: {error}", stacklevel=2)
