"""Sends a script's CUDA calls to the active accelerator."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from accel.backends.base import Accelerator
from accel.backends.redirect.cuda_module import redirect_cuda_module
from accel.backends.redirect.devices import Target, redirect_tensors
from accel.backends.redirect.patches import Patches
from accel.backends.redirect.training import redirect_training
from accel.backends.selection import get_accelerator
from accel.errors import BackendError

_active: list[Redirection] = []


def redirect_cuda(backend: str | None = None) -> Redirection:
    """From now on, what asks for CUDA gets the active accelerator, or `backend`.

    The result lists what was redirected, and ends the redirection by `undo()` or as a context manager.
    Calls nest: torch is put back when every one has been undone. On the cuda backend nothing changes.

    Args:
        backend: A name as for `get_accelerator`.

    Example:
        ```python
        with accel.redirect_cuda() as redirection:
            model.cuda()
        print(redirection)
        ```
    """
    hw = get_accelerator(backend)
    if _active and _active[0].accelerator is not hw:
        raise BackendError(
            f"CUDA is already redirected to {_active[0].accelerator.name}. Call undo() on that redirection "
            f"before redirecting to {hw.name}."
        )
    _active.append(Redirection(hw, _active[0]._patches if _active else _apply(hw)))
    return _active[-1]


class Redirection:
    def __init__(self, accelerator: Accelerator, patches: Patches) -> None:
        self.accelerator = accelerator
        self._patches = patches

    @property
    def redirected(self) -> dict[str, int]:
        """Each kind of call that was redirected, and how many times, in order of first use."""
        return dict(self._patches.uses)

    def _listen(self, listener: Callable[[str], None]) -> None:
        self._patches.uses.listener = listener

    def undo(self) -> None:
        """Tensors stay where they were put."""
        if self in _active:
            _active.remove(self)
            if not _active:
                self._patches.undo()

    def __enter__(self) -> Redirection:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __str__(self) -> str:
        hw = self.accelerator
        where = f"{hw.name}{' (a simulation)' if hw.capabilities.simulated else ''}"
        if not self.redirected:
            return f"No CUDA call needed redirecting to {where}."
        rows = (f"{count:>8}  {what}" for what, count in self.redirected.items())
        return "\n".join([f"CUDA calls redirected to {where}:", *rows])


class _RedirectOnArrival:
    """Unpickled by a spawned process before it imports the script."""

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def __reduce__(self) -> tuple[Any, ...]:
        return redirect_cuda, (self.backend,)


def is_cuda(hw: Accelerator) -> bool:
    return hw.device_type == "cuda"


def _apply(hw: Accelerator) -> Patches:
    patches = Patches()
    if is_cuda(hw):
        return patches
    target = Target(hw)
    preparation = spawn.get_preparation_data
    try:
        redirect_tensors(patches, target)
        redirect_cuda_module(patches, target)
        redirect_training(patches, target)
        patches.replace(
            spawn,
            "get_preparation_data",
            lambda name: {**preparation(name), "accel": _RedirectOnArrival(hw.name)},
        )
        patches.rebind_imported_names()
    except BaseException:
        patches.undo()
        raise
    return patches
