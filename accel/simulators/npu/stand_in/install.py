"""Registers the simulated device with torch. That happens once, and lasts as long as the process."""

import sys
from functools import cache

import torch
import torch.distributed as dist
from torch.utils import backend_registration

from accel.backends.selection import NoSuchHardware
from accel.errors import BackendError
from accel.simulators import compiling, npu
from accel.simulators.card import CARD
from accel.simulators.npu.stand_in import patches, vendor
from accel.simulators.npu.stand_in.autocast import register_autocast
from accel.simulators.npu.stand_in.collectives import register_collectives
from accel.simulators.npu.stand_in.driver import register_operators
from accel.simulators.npu.stand_in.pinning import register_pinning

_SET_UP = "_setup_privateuseone_for_python_backend"


@cache
def install() -> list[torch.library.Library]:
    """The cache keeps the libraries alive, and with them the kernels."""
    if not hasattr(backend_registration, _SET_UP) or not hasattr(torch._C, "_acc"):
        raise BackendError(
            f"Its stand-in needs hooks for devices written in Python, and torch {torch.__version__} has "
            "none. Install torch 2.11 or later, or run `accel setup sim-npu`."
        )
    owner = "cuda" if torch.cuda._initialized else torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise NoSuchHardware(
            f"torch allows a process one kind of accelerator, and this one already uses {owner}. "
            "Run the simulator in a process of its own, with ACCEL_BACKEND=sim-npu."
        )
    switch_card()
    earlier_accelerator = patches.default_accelerator()
    getattr(backend_registration, _SET_UP)("npu", vendor.npu)
    sys.modules.update({"torch.npu.amp": vendor.npu.amp, "torch.npu.random": vendor.npu})
    aten, c10d, every_namespace = (torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_"))
    register_operators(aten)
    register_pinning(aten)
    register_autocast(aten, every_namespace)
    if dist.is_available():
        register_collectives(c10d)
    patches.patch_torch(earlier_accelerator)
    compiling.run_graphs_eagerly()
    return [aten, c10d, every_namespace]


def switch_card() -> None:
    """Follow the environment to another profile."""
    CARD.configure("sim-npu", "npu", npu.profile())


def unsupported_engines() -> dict[str, str]:
    lacks = {"deepspeed": "DeepSpeed needs the real torch_npu, which `accel setup sim-npu` fetches"}
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        lacks["fsdp"] = f"FSDP resizes storages, which the stand-in cannot do on torch {torch.__version__}"
    return lacks
