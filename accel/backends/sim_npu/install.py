"""Registers the simulated device with torch. That happens once, and lasts as long as the process."""

import sys
from functools import cache

import torch
import torch.distributed as dist
from torch.utils import backend_registration

from accel.backends.selection import NoSuchHardware
from accel.backends.sim_npu import patches, vendor
from accel.backends.sim_npu.autocast import register_autocast
from accel.backends.sim_npu.collectives import register_collectives
from accel.backends.sim_npu.dispatch import register_operators
from accel.backends.sim_npu.pinning import register_pinning
from accel.backends.sim_npu.recurrent import register_recurrent_cells
from accel.errors import BackendError

_SET_UP = "_setup_privateuseone_for_python_backend"


@cache
def install() -> list[torch.library.Library]:
    """The cache keeps the libraries alive, and with them the kernels."""
    if not hasattr(backend_registration, _SET_UP) or not hasattr(torch._C, "_acc"):
        raise BackendError(
            f"The simulator needs hooks for devices written in Python, and torch {torch.__version__} "
            "has none. Install torch 2.11 or later."
        )
    owner = "cuda" if torch.cuda._initialized else torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise NoSuchHardware(
            f"torch allows a process one kind of accelerator, and this one already uses {owner}. "
            "Run the simulator in a process of its own, with ACCEL_BACKEND=sim-npu."
        )
    earlier_accelerator = patches.default_accelerator()
    getattr(backend_registration, _SET_UP)("npu", vendor.npu)
    sys.modules["torch.npu.amp"] = vendor.npu.amp
    aten, c10d, every_namespace = (torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_"))
    register_operators(aten)
    register_recurrent_cells(aten)
    register_pinning(aten)
    register_autocast(aten, every_namespace)
    if dist.is_available():
        register_collectives(c10d)
    patches.patch_torch(earlier_accelerator)
    return [aten, c10d, every_namespace]
