"""Runs a user's model builder with the weights in scratch files, so that memory never holds them all.

The builder runs as written, random draws and checkpoint loading included, so every engine starts from the
same weights.
"""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from accel.errors import ModelError
from accel.torch_internals import tree_leaves

_SMALLEST_BYTES = 2**16
_mapped: WeakSet[torch.UntypedStorage] = WeakSet()


def build_in_files(builder: Callable[[], Any]) -> Any:
    if sys.platform != "linux":
        return builder()
    hook = register_module_parameter_registration_hook(_move_to_file)
    try:
        with _ReleaseAfterUse():
            return builder()
    finally:
        hook.remove()


def release(tensor: Tensor) -> None:
    """Take a mapped tensor's pages out of memory. Its file keeps the values."""
    if _is_plain(tensor) and (storage := tensor.untyped_storage()) in _mapped:
        address, length = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)


def _is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    return value.is_cpu and value.layout == torch.strided


def _move_to_file(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if (
        not _is_plain(parameter)
        or parameter.nbytes < _SMALLEST_BYTES
        or parameter.untyped_storage() in _mapped
    ):
        return
    try:
        with tempfile.NamedTemporaryFile(prefix="accel-weight-") as file:
            # Reserved now, because a full disk met through a mapping kills the process.
            os.posix_fallocate(file.fileno(), 0, parameter.nbytes)
            mapped = torch.from_file(file.name, True, parameter.numel(), dtype=parameter.dtype, device="cpu")
    except OSError as error:
        raise ModelError(
            f"The model is built through scratch files in {tempfile.gettempdir()}, which failed: "
            f"{error.strerror}. Set TMPDIR to a disk with room for the weights of each local rank."
        ) from error
    _mapped.add(mapped.untyped_storage())
    parameter.data = mapped.view(parameter.shape).copy_(parameter.data)
    release(parameter)


class _ReleaseAfterUse(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs)):
            release(value)
        return result
