"""One PyTorch codebase for NVIDIA CUDA, Huawei Ascend NPU and plain CPU.

Names load on first use, so that importing accel loads neither torch nor a vendor library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from accel.backends import get_accelerator
from accel.backends.autoload import defer_vendor_autoload
from accel.backends.selection import NoSuchHardware, selected_simulator
from accel.errors import AccelError

if TYPE_CHECKING:
    from accel import models, ops, optim
    from accel.backends.base import Accelerator
    from accel.backends.capabilities import Capabilities
    from accel.backends.redirect import redirect_cuda
    from accel.backends.reporting import print_rank_0, see_memory_usage
    from accel.engines.base import Engine
    from accel.engines.prepare import prepare
    from accel.engines.saving.bundles import load, save
    from accel.masks import Mask
    from accel.parallel.spec import ModelSpec

__version__ = "0.1.0"
__all__ = [
    "AccelError",
    "Accelerator",
    "Capabilities",
    "Engine",
    "Mask",
    "ModelSpec",
    "NoSuchHardware",
    "get_accelerator",
    "load",
    "models",
    "ops",
    "optim",
    "prepare",
    "print_rank_0",
    "redirect_cuda",
    "save",
    "see_memory_usage",
]

_DEFINED_IN = {
    "Accelerator": "accel.backends.base",
    "Capabilities": "accel.backends.capabilities",
    "Engine": "accel.engines.base",
    "Mask": "accel.masks",
    "ModelSpec": "accel.parallel.spec",
    "load": "accel.engines.saving.bundles",
    "prepare": "accel.engines.prepare",
    "print_rank_0": "accel.backends.reporting",
    "redirect_cuda": "accel.backends.redirect",
    "save": "accel.engines.saving.bundles",
    "see_memory_usage": "accel.backends.reporting",
}

defer_vendor_autoload()
if _simulator := selected_simulator():
    import_module("accel.simulators.startup").load_for_script(_simulator)


def __getattr__(name: str) -> Any:
    if name in _DEFINED_IN:
        return getattr(import_module(_DEFINED_IN[name]), name)
    if name in __all__:
        return import_module(f"accel.{name}")
    raise AttributeError(f"module 'accel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
