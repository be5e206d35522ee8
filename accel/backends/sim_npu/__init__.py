"""An Ascend card simulated on the CPU: the real npu adapter, over a stand-in for torch_npu."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch

from accel.backends.autoload import offer_stand_in, simulator_is_selected
from accel.backends.npu import NpuAccelerator
from accel.backends.selection import get_accelerator
from accel.backends.sim_npu import importable, vendor
from accel.backends.sim_npu.card import CARD, MEMORY_VARIABLE, PROFILE_VARIABLE
from accel.backends.sim_npu.install import install
from accel.backends.sim_npu.rules import RuleError, RuleWarning

__all__ = ["RuleError", "RuleWarning", "SimulatedNpuAccelerator", "simulate"]

_UNSUPPORTED_ENGINES = {
    "deepspeed": "DeepSpeed needs the real torch_npu, and builds operators against the CANN toolkit",
    "apex-ddp": "apex runs only on CUDA",
}
if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
    _UNSUPPORTED_ENGINES["fsdp"] = (
        f"FSDP resizes storages, which the simulator cannot do on torch {torch.__version__}"
    )


class SimulatedNpuAccelerator(NpuAccelerator):
    name = "sim-npu"

    def __init__(self) -> None:
        CARD.configure(os.environ)
        install()
        offer_stand_in()
        super().__init__(vendor)

    def _read_card(self) -> None:
        super()._read_card()
        self.capabilities = replace(
            self.capabilities,
            hardware=f"{self.capabilities.hardware} (simulated on the CPU)",
            # No precision is faster than fp32 here.
            native_bf16=False,
            native_fp16=False,
            tf32=False,
            unsupported_engines=_UNSUPPORTED_ENGINES,
            shared_device=True,
            pinned_memory=False,
            simulated=True,
        )

    def _reconfigure(self, variables: dict[str, str | None]) -> None:
        for key, value in variables.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value
        CARD.configure(os.environ)
        self._read_card()


@contextmanager
def simulate(
    profile: str | None = None, memory: int | str | None = None
) -> Iterator[SimulatedNpuAccelerator]:
    """Select sim-npu for a block, and for processes started in it, with another profile or memory size.

    `profile` is "910a" or "910b2"; `memory` is bytes, or text like "512MB".
    """
    hw = cast(SimulatedNpuAccelerator, get_accelerator("sim-npu"))
    asked = {"ACCEL_BACKEND": hw.name, PROFILE_VARIABLE: profile, MEMORY_VARIABLE: memory}
    earlier = {key: os.environ.get(key) for key in asked}
    try:
        hw._reconfigure({key: str(value) for key, value in asked.items() if value is not None})
        yield hw
    finally:
        hw._reconfigure(earlier)
        if not simulator_is_selected():
            importable.withdraw()
