"""Pinned host memory. torch would ask the simulated device for an allocator, so here it is only a label."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from accel.simulators.npu.stand_in.tensors import CPU_KERNEL


def _label(tensor: Tensor) -> Tensor:
    tensor.untyped_storage()._pinned = True  # type: ignore[attr-defined]
    return tensor


def register_pinning(library: torch.library.Library) -> None:
    library.impl("_pin_memory", lambda tensor, device=None: _label(tensor.clone()), "CPU")
    library.impl("is_pinned", lambda tensor, device=None: hasattr(tensor.untyped_storage(), "_pinned"), "CPU")


@cache
def allow_pinned_allocation() -> torch.library.Library:
    """DDP's search for unused parameters needs this. It slows host allocation, so it waits until then."""
    original = torch.library.get_kernel("aten::empty_strided", "CPU")

    def empty_strided(*args: Any, pin_memory: bool | None = None, **kwargs: Any) -> Tensor:
        tensor = original.call_boxed(CPU_KERNEL, *args, **kwargs)
        return _label(tensor) if pin_memory else tensor

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is replaced.
        library.impl("empty_strided", empty_strided, "CPU")
    return library
