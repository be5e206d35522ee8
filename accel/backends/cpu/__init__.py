"""The host's processors as a backend."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.capabilities import Capabilities
from accel.backends.cpu import block, library, matmul, pointwise, updates
from accel.backends.cpu.attention import packed_attention, short_attention
from accel.backends.cpu.heap import keep_freed_memory
from accel.backends.host import host_memory
from accel.backends.packing import Lengths
from accel.backends.processor import describe_processor, native_halves
from accel.masks import Mask

_KERNELS: tuple[Callable[..., Any], ...] = (
    block.transformer_block,
    pointwise.gelu,
    pointwise.layer_norm,
    pointwise.rms_norm,
    pointwise.rotary,
    pointwise.swiglu,
    matmul.cross_entropy_rows,
    updates.lamb_direction,
    updates.squared_norms,
)
_MATMULS = (matmul.linear, matmul.multiply_into)


class CpuAccelerator(Accelerator):
    """Memory figures are the process's resident size: torch keeps no count of host tensors."""

    name = "cpu"
    device_type = "cpu"

    def __init__(self) -> None:
        processor = describe_processor()
        halves = native_halves(processor.features)
        offered = _KERNELS + (_MATMULS if library.prefers_own_matmul() else ())
        self._kernels = {} if library.switched_off() else {kernel.__name__: kernel for kernel in offered}
        self.capabilities = Capabilities(
            hardware=processor.name,
            native_bf16="bf16" in halves,
            native_fp16="fp16" in halves,
            fused_kernels=frozenset(() if library.why_absent() else self._kernels),
            attention_kernels=frozenset(() if library.why_absent() else ("attention", "packed_attention")),
            optimizer_kernels=("torch-fused",),
            host_memory=True,
            shared_device=True,
            compile=True,
            fused_grad_scale=True,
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

    def tune_process(self) -> None:
        keep_freed_memory()

    def versions(self) -> dict[str, str]:
        if absent := library.why_absent():
            return {"cpu kernels": f"not in use: {absent}"}
        return {"cpu kernels": "compiled" if library.functions() else "not in use: they did not compile"}

    def kernel(self, name: str) -> Callable[..., Any] | None:
        return self._kernels.get(name)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
        if not dropout and not torch.compiler.is_compiling():
            out = short_attention(q, k, v, mask, scale)
            if out is not NotImplemented:
                return out
        return super()._attend(q, k, v, mask, scale, dropout)

    def _attend_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        key_lengths: Lengths,
        causal: bool,
        scale: float,
        dropout: float,
    ) -> Tensor:
        kernel = (
            torch.compiler.disable(packed_attention) if torch.compiler.is_compiling() else packed_attention
        )
        return kernel(q, k, v, lengths, key_lengths, causal, scale, dropout)
