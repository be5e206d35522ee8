"""Redirects the devices that tensors, generators and loaded files are put on."""

import re
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from accel.backends.base import Accelerator
from accel.backends.ranks import current_ranks
from accel.backends.redirect.patches import Patches, called_by_script
from accel.errors import BackendError

_CUDA = re.compile(r"cuda(?::(\d+))?")
_TENSOR_TYPES = {
    f"{kind}Tensor": getattr(torch, f"{kind}Tensor")
    for kind in ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")
}


class Target:
    """The accelerator, with its devices numbered as the script numbers GPUs."""

    def __init__(self, hw: Accelerator) -> None:
        self.hw = hw
        self.current = hw.current_device()

    def count(self) -> int:
        shared = self.hw.capabilities.shared_device
        return max(self.hw.device_count(), current_ranks().local_world_size if shared else 0)

    def real_index(self, index: int) -> int:
        count = self.hw.device_count()
        if index >= count and not self.hw.capabilities.shared_device:
            raise BackendError(
                f"The script asks for cuda:{index}, and {self.hw.name} has {count} devices, numbered from 0. "
                "Use a lower index, or make more devices visible."
            )
        return index % count

    def index(self, device: object) -> int:
        """The script's number for a device given in any of the ways that torch.cuda takes."""
        if isinstance(device, int):
            return self.current if device < 0 else device
        digits = str(device).partition(":")[2]
        return int(digits) if digits else self.current

    def select(self, device: object) -> None:
        index = self.index(device)
        self.hw.set_device(self.real_index(index))
        self.current = index

    def device(self, device: object = None) -> torch.device:
        return torch.device(self.hw.device_name(self.real_index(self.index(device))))

    def translate(self, device: Any) -> Any:
        """`device` itself, unless it names a GPU. A bare number does."""
        if type(device) is not int and not (
            isinstance(device, (str, torch.device)) and _CUDA.fullmatch(str(device))
        ):
            return device
        # Without an index it follows later calls of set_device.
        return torch.device(self.hw.device_name()) if str(device) == "cuda" else self.device(device)


class _Translating(TorchFunctionMode):
    """Sees every call of a torch function, however the script imported it."""

    def __init__(self, patches: Patches, target: Target) -> None:
        super().__init__()
        self.uses, self.target, self.active = patches.uses, target, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.active:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._translate(kwargs["device"], "device=")}
        if kwargs.get("pin_memory") and not self.target.hw.capabilities.pinned_memory:
            self.uses["pinned memory"] += 1
            kwargs = {**kwargs, "pin_memory": False}
        if func is torch.device:
            if called_by_script(caller := sys._getframe(1)) and not _checks_device_type(caller):
                return self._translate(_spelled_out(*args, **kwargs), "torch.device", otherwise=func)
        elif name == "_parse_to" and args:
            args = (self._translate(args[0], "Module.to"), *args[1:])
        elif name == "to" and len(args) > 1:
            args = (args[0], self._translate(args[1], "Tensor.to"), *args[2:])
        elif name == "type" and len(args) > 1 and (kind := _cuda_tensor_type(args[1])):
            self.uses["Tensor.type"] += 1
            return args[0].to(self.target.device(), kind.dtype)
        elif name == "__get__" and func.__self__ is Tensor.is_cuda and called_by_script(sys._getframe(1)):
            self.uses["Tensor.is_cuda"] += 1
            return args[0].device.type == self.target.hw.device_type
        return func(*args, **kwargs)

    def _translate(self, device: Any, what: str, otherwise: Callable[[Any], Any] = lambda same: same) -> Any:
        translated = self.target.translate(device)
        if translated is device:
            return otherwise(device)
        self.uses[what] += 1
        return translated

    def leave(self) -> None:
        """Modes entered after this one stay. In other threads it stays too, and does nothing."""
        self.active = False
        others = [_pop_mode() for _ in _get_current_function_mode_stack()]
        for mode in reversed(others):
            if mode is not self:
                _push_mode(mode)


def _checks_device_type(frame: FrameType) -> bool:
    """Lightning refuses a device that is not called cuda, so its own are translated only at their use."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("lightning", "lightning_fabric", "pytorch_lightning")


def redirect_tensors(patches: Patches, target: Target) -> None:
    mode = _Translating(patches, target)
    _push_mode(mode)
    patches.on_undo(mode.leave)

    def within_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **options: Any) -> Any:
            with mode:
                return function(*args, **options)

        return run

    # A mode belongs to one thread, and is off inside the call it handles, as a whole backward pass is.
    patches.replace(threading.Thread, "_bootstrap_inner", within_mode(threading.Thread._bootstrap_inner))  # type: ignore[attr-defined]
    patches.replace(torch.autograd, "_engine_run_backward", within_mode(torch.autograd._engine_run_backward))

    def cuda(tensor: Tensor, device: object = None, non_blocking: bool = False, **options: Any) -> Tensor:
        patches.uses[".cuda()"] += 1
        return tensor.to(target.device(device), non_blocking=non_blocking, **options)

    def pin_memory(tensor: Tensor, device: object = None) -> Tensor:
        patches.uses["pinned memory"] += 1
        return tensor

    patches.replace(Tensor, "cuda", cuda)
    # Everything runs on one stream, so no tensor is in use on another.
    patches.replace(Tensor, "record_stream", lambda tensor, stream: None)
    if not target.hw.capabilities.pinned_memory:
        patches.replace(Tensor, "pin_memory", pin_memory)
    _redirect_loading(patches, target)


def tensor_types(target: Target) -> dict[str, Any]:
    """torch.cuda.FloatTensor and its kin."""

    class OnTarget(type):
        host_type: Any

        def __call__(cls, *args: Any, device: object = None) -> Tensor:
            return cls.host_type(*args).to(target.device(device))

        def __instancecheck__(cls, value: object) -> bool:
            placed = isinstance(value, Tensor) and value.device.type == target.hw.device_type
            return placed and getattr(value, "dtype", None) == cls.host_type.dtype

    return {name: OnTarget(name, (), {"host_type": kind}) for name, kind in _TENSOR_TYPES.items()}


def _cuda_tensor_type(kind: object) -> Any:
    if isinstance(kind, str):
        return _TENSOR_TYPES.get(kind.removeprefix("torch.cuda."))
    return getattr(kind, "host_type", None)


def _spelled_out(type: Any = None, index: int | None = None, device: Any = None) -> Any:
    """The arguments of torch.device as one."""
    return (device if type is None else type) if index is None else f"{type}:{index}"


def _redirect_loading(patches: Patches, target: Target) -> None:
    restore = torch.serialization.default_restore_location

    def restore_on_target(storage: Any, location: str) -> Any:
        """Reached for `map_location`, and for a file that was saved from a GPU."""
        translated = target.translate(location)
        if translated is not location:
            patches.uses["torch.load"] += 1
        return restore(storage, str(translated))

    def storage_cuda(storage: Any, device: object = None, non_blocking: bool = False) -> Any:
        return restore_on_target(storage, f"cuda:{target.index(device)}")

    patches.replace(torch.serialization, "default_restore_location", restore_on_target)
    patches.replace(torch.UntypedStorage, "cuda", storage_cuda)
