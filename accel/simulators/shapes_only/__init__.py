"""Turns a loaded simulator into one rank of a job of any size, which computes only its small tensors.

Tensors still come from the vendor's allocator. Their pages cost nothing, because nothing writes them.
"""

from importlib import import_module

import torch

from accel.backends import kernel_checks
from accel.simulators import npu, startup
from accel.simulators.card import CARD
from accel.simulators.shapes_only import allocations, host, kernels, ranks
from accel.simulators.shapes_only.observer import Observer


class Allocator:
    """What the vendor's allocator says of this rank's card."""

    def __init__(self, simulator: str) -> None:
        self._stub, self._module = startup.driver(simulator).stub(), getattr(torch, CARD.device_type)
        self.capacity = CARD.profile.memory

    def is_overdrawn(self) -> bool:
        """Whether a real card would have run out of memory by now."""
        return bool(self._stub.library.accel_is_overdrawn())

    def peak(self) -> int:
        return self._module.max_memory_allocated() if self._module.is_initialized() else 0


def why_not(simulator: str) -> str | None:
    if simulator == "sim-npu" and (reason := npu.why_stand_in()):
        return f"A run at full size on Ascend needs the real torch_npu and its allocator, but {reason}."
    return None


def install(simulator: str, observer: Observer) -> Allocator:
    """Call it before any operator has run on the loaded simulator. It lasts as long as the process."""
    vendor = startup.driver(simulator)
    driver = import_module(f"{vendor.__name__}.driver").install()
    vendor.stub().library.accel_allow_overdraft()
    # Large tensors hold no values here, so a kernel's result would say nothing about it.
    kernel_checks.POLICY.checked = False
    allocations.install(driver, observer)
    kernels.install(driver, observer)
    host.install(driver)
    ranks.install(driver, vendor.stub(), observer)
    return Allocator(simulator)
