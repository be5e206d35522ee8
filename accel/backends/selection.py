"""Which backend runs, and why the others do not."""

from __future__ import annotations

import os
import warnings
from functools import cache
from glob import glob
from importlib import import_module
from typing import TYPE_CHECKING

from accel.errors import BackendError, suggest

if TYPE_CHECKING:
    import torch

    from accel.backends.base import Accelerator

_BUILT_IN = {
    "npu": "accel.backends.npu:NpuAccelerator",
    "cuda": "accel.backends.cuda:CudaAccelerator",
    "cpu": "accel.backends.cpu:CpuAccelerator",
    "sim-npu": "accel.simulators.npu.accelerator:SimulatedNpuAccelerator",
    "sim-cuda": "accel.simulators.cuda.accelerator:SimulatedCudaAccelerator",
}
# The NPU comes first: its transfer_to_npu module makes CUDA look available.
_PROBED = ("npu", "cuda", "cpu")
# Each with the backend that it simulates. torch allows a process one kind of accelerator, so they run alone.
SIMULATORS = {"sim-npu": "npu", "sim-cuda": "cuda"}
_VARIABLES = ("ACCEL_BACKEND", "DS_ACCELERATOR")

_loaded: dict[str, Accelerator] = {}
_failures: dict[str, str] = {}
# Backends may share a device type, as a plug-in that computes on the host does. The last one selected has it.
_by_device_type: dict[str, Accelerator] = {}


class NoSuchHardware(BackendError):
    """Raised by a backend's constructor when the machine has none of its devices, which is no fault.

    Example:
        ```python
        if not vendor.device_count():
            raise accel.NoSuchHardware("the vendor's driver sees no device")
        ```
    """


def get_accelerator(name: str | None = None) -> Accelerator:
    """The backend to compute on. Each is made once, and shared.

    Args:
        name: "cuda", "npu", "cpu", "sim-cuda", "sim-npu" or a plug-in's name. By default ACCEL_BACKEND
            or DS_ACCELERATOR decides, and then the first of npu, cuda and cpu that this machine has.

    Example:
        ```python
        hw = accel.get_accelerator()
        model = model.to(hw.device)
        ```
    """
    return select(name)[0]


def select(name: str | None = None) -> tuple[Accelerator, str]:
    """The backend in force and the reason for it."""
    accelerator, reason = _choose(name)
    _by_device_type[accelerator.device_type] = accelerator
    return accelerator, reason


def _choose(name: str | None) -> tuple[Accelerator, str]:
    requests = [(name, "asked for by name"), *((os.environ.get(key), f"set by {key}") for key in _VARIABLES)]
    for request, reason in requests:
        wanted = (request or "").strip().lower()
        if wanted and wanted != "auto":
            return _require(wanted, reason), reason
    passed_over: list[str] = []
    for candidate in _PROBED:
        if _load(candidate, warn=True):
            return _loaded[candidate], "; ".join(passed_over) or "the first backend found"
        passed_over.append(f"{candidate}: {_failures[candidate].rstrip('.')}")
    raise BackendError(f"No backend works ({'; '.join(passed_over)}). Reinstall torch.")


def accelerator_for(device: torch.device) -> Accelerator:
    """The backend that a tensor on `device` belongs to. Meta tensors count as the host's."""
    device_type = "cpu" if device.type == "meta" else device.type
    if device_type not in _by_device_type and get_accelerator().device_type != device_type:
        loaded = (name for name, accelerator in _loaded.items() if accelerator.device_type == device_type)
        get_accelerator("cpu" if device_type == "cpu" else next(loaded, device_type))
    return _by_device_type[device_type]


def backend_names() -> list[str]:
    return [*_BUILT_IN, *(name for name in _plug_ins() if name not in _BUILT_IN)]


def selected_simulator(name: str | None = None) -> str | None:
    """The simulator that `name`, or else ACCEL_BACKEND, asks for. Nothing is loaded."""
    wanted = (name or os.environ.get("ACCEL_BACKEND", "")).strip().lower()
    return wanted if wanted in SIMULATORS else None


def has_device_files() -> bool:
    """Whether a vendor's driver shows this machine a card. It needs no torch, so it disturbs no simulator."""
    return any(glob(pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/davinci_manager"))


def mark_simulated(simulator: str) -> None:
    """Keep probing from taking a loaded simulator's device for a real card."""
    _failures.setdefault(SIMULATORS[simulator], f"this process has loaded {simulator}, a simulation of it")


def why_unavailable(name: str) -> str | None:
    """Try a backend, and return the cause if it cannot be used."""
    return None if _load(name) else _failures[name]


def _require(name: str, reason: str) -> Accelerator:
    if name not in _BUILT_IN and name not in _plug_ins():
        known = backend_names()
        raise BackendError(
            f"Unknown backend {name!r} ({reason}).{suggest(name, known)} Use one of {', '.join(known)}."
        )
    if not _load(name):
        raise BackendError(
            f"The {name} backend ({reason}) cannot be used: {_failures[name].rstrip('.')}. "
            "Run `accel doctor` to see the backends that can."
        )
    return _loaded[name]


def _load(name: str, warn: bool = False) -> bool:
    if name not in _loaded and name not in _failures:
        module, _, attribute = (_BUILT_IN.get(name) or _plug_ins()[name]).partition(":")
        try:
            if name in SIMULATORS:
                import_module("accel.simulators.startup").load(name)
            _loaded[name] = getattr(import_module(module), attribute)()
        except NoSuchHardware as error:
            _failures[name] = str(error)
        except Exception as error:  # A vendor's import can fail in any way.
            known = isinstance(error, BackendError)
            _failures[name] = str(error) if known else f"{type(error).__name__}: {error}"
            if warn:
                warnings.warn(f"The {name} backend is present but unusable: {_failures[name]}", stacklevel=4)
    return name in _loaded


@cache
def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points  # Slow to import, and most runs never need it.

    return {point.name.lower(): point.value for point in entry_points(group="accel.backends")}
