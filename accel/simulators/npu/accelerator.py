"""The real `npu` adapter, on a simulated card."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import cast

from accel.backends.npu import NpuAccelerator
from accel.backends.selection import get_accelerator
from accel.simulators import npu
from accel.simulators.capabilities import simulated
from accel.simulators.card import CARD
from accel.simulators.npu.stand_in import finder
from accel.simulators.profiles import MEMORY_VARIABLE, PROFILE_VARIABLE


class SimulatedNpuAccelerator(NpuAccelerator):
    name = "sim-npu"

    def __init__(self) -> None:
        super().__init__(
            import_module("accel.simulators.npu.stand_in.vendor" if npu.why_stand_in() else "torch_npu")
        )

    def total_memory(self) -> int:
        # The vendor's library remembers the first size, and `simulate` may have changed it.
        return CARD.profile.memory

    def _read_card(self) -> None:
        super()._read_card()
        if reason := npu.why_stand_in():
            software = f"accel's stand-in for torch_npu, because {reason}"
            lacks = import_module("accel.simulators.npu.stand_in.install").unsupported_engines()
        else:
            software, lacks = f"the real torch_npu {self._vendor.__version__}", {}
        # The stand-in has no allocator for pinned memory, and its operators are Python functions.
        self.capabilities = replace(
            simulated(self.capabilities, software, lacks),
            pinned_memory=not reason,
            traceable_kernels=not reason,
        )

    def _reconfigure(self, variables: dict[str, str | None]) -> None:
        for key, value in variables.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value
        npu.installer().switch_card()
        self._read_card()


@contextmanager
def simulate(
    profile: str | None = None, memory: int | str | None = None
) -> Iterator[SimulatedNpuAccelerator]:
    """Select sim-npu for a block, and for processes started in it, with another profile or memory size.

    Args:
        profile: "910a" or "910b2".
        memory: The card's size in bytes, or as text like "512MB".

    Example:
        ```python
        with simulate(profile="910a") as hw:
            assert not hw.is_bf16_supported()
        ```
    """
    finder.require()
    hw = cast(SimulatedNpuAccelerator, get_accelerator("sim-npu"))
    asked = {"ACCEL_BACKEND": hw.name, PROFILE_VARIABLE: profile, MEMORY_VARIABLE: memory}
    earlier = {key: os.environ.get(key) for key in asked}
    try:
        hw._reconfigure({key: str(value) for key, value in asked.items() if value is not None})
        yield hw
    finally:
        hw._reconfigure(earlier)
        if npu.why_stand_in() and not finder.is_selected():
            import_module("accel.simulators.npu.stand_in.importable").withdraw()
