"""The host's processors as a backend."""

import platform
import sys
from pathlib import Path

import psutil
import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.capabilities import Capabilities
from accel.backends.host import host_memory


def _cpu_info() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


class CpuAccelerator(Accelerator):
    """Memory figures are the process's resident size: torch keeps no count of host tensors."""

    name = "cpu"
    device_type = "cpu"

    def __init__(self) -> None:
        info = _cpu_info()
        flags = set(info.get("flags", info.get("Features", "")).split())
        self.capabilities = Capabilities(
            hardware=info.get("model name") or f"{platform.machine()} CPU",
            native_bf16=bool(flags & {"amx_bf16", "avx512_bf16", "bf16"}),
            native_fp16="amx_fp16" in flags,
            optimizer_kernels=("torch-fused",),
            host_memory=True,
            shared_device=True,
            compile=True,
        )
        self._peak = 0

    def device_count(self) -> int:
        return 1

    def set_device(self, index: int) -> None:
        """Every local rank shares the one host."""

    def current_device(self) -> int:
        return 0

    def device_name(self, index: int | None = None) -> str:
        return "cpu"

    def synchronize(self) -> None:
        """Host operations finish before they return."""

    def memory_allocated(self) -> int:
        resident = psutil.Process().memory_info().rss
        self._peak = max(self._peak, resident)
        return resident

    def max_memory_allocated(self) -> int:
        self.memory_allocated()
        if sys.platform == "linux":
            high_water = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[:1]
            self._peak = max([self._peak, *(int(kib) * 1024 for kib in high_water)])
        return self._peak

    def reset_peak_memory(self) -> None:
        self._peak = 0
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return  # Only Linux has a resettable high-water mark.

    def total_memory(self) -> int:
        return host_memory()

    def seed_device(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)
