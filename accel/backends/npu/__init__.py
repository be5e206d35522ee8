"""Huawei Ascend cards, through torch_npu."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends import kernel_checks
from accel.backends.attention_routes import outside_graphs
from accel.backends.autoload import SIMULATED_ORIGIN
from accel.backends.base import Accelerator
from accel.backends.cards import npu_capabilities
from accel.backends.npu.attention import FusedAttention
from accel.backends.npu.kernels import KERNELS
from accel.backends.npu.optimizer import FlatAdam
from accel.backends.npu.scaler import scaler_class
from accel.backends.packing import Lengths
from accel.backends.selection import NoSuchHardware
from accel.errors import BackendError
from accel.masks import Mask

_DRIVER = Path("/dev/davinci_manager")


def _import_vendor() -> Any:
    spec = find_spec("torch_npu")
    if spec is None or spec.origin == SIMULATED_ORIGIN:
        if _DRIVER.exists():
            raise BackendError(
                "This machine has an Ascend driver, but torch_npu is not installed. "
                f"Install the torch-npu release that matches torch {torch.__version__}."
            )
        raise NoSuchHardware("torch_npu is not installed")
    try:
        return import_module("torch_npu")
    except Exception as error:  # A missing toolkit or a mismatched torch can fail in any way.
        raise BackendError(
            f"torch_npu is installed but does not import ({type(error).__name__}: {error}). Source the CANN "
            f"toolkit's set_env.sh, and check that torch_npu's version matches torch {torch.__version__}."
        ) from error


class NpuAccelerator(Accelerator):
    name = "npu"
    device_type = "npu"

    def __init__(self, vendor: Any = None) -> None:
        """`vendor` takes the place of the torch_npu module."""
        self._vendor = vendor or _import_vendor()
        self._npu = self._vendor.npu
        if not self._npu.is_available():
            raise (BackendError if _DRIVER.exists() else NoSuchHardware)(
                "torch_npu sees no device. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
            )
        self._fused_attention = FusedAttention(self._vendor)
        self._read_card()

    def _read_card(self) -> None:
        # Names mislead: "Ascend910B" is of the first generation and "Ascend910B1" of the second.
        self._second_generation = second = bool(self._npu.is_bf16_supported())
        self.capabilities = replace(
            npu_capabilities(self._npu.get_device_name(), bf16=second),
            overflow="inf" if self._npu.utils.is_support_inf_nan() else "saturate",
        )
        kernel_checks.forget(self)

    def device_count(self) -> int:
        return self._npu.device_count()

    def set_device(self, index: int) -> None:
        self._npu.set_device(index)

    def current_device(self) -> int:
        return self._npu.current_device()

    def synchronize(self) -> None:
        self._npu.synchronize()

    def memory_allocated(self) -> int:
        return self._npu.memory_allocated()

    def max_memory_allocated(self) -> int:
        return self._npu.max_memory_allocated()

    def reset_peak_memory(self) -> None:
        self._npu.reset_peak_memory_stats()

    def total_memory(self) -> int:
        return self._npu.get_device_properties(self.current_device()).total_memory

    def empty_cache(self) -> None:
        self._npu.empty_cache()

    def seed_device(self, seed: int) -> None:
        self._npu.manual_seed(seed)

    def get_rng_state(self) -> Tensor:
        return self._npu.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        self._npu.set_rng_state(state)

    def set_compile_mode(self, jit_compile: bool = True) -> None:
        self._npu.set_compile_mode(jit_compile=jit_compile)
        kernel_checks.forget(self)

    def set_tf32(self, enabled: bool) -> None:
        """Ascend's name for the format is HF32."""
        if self.capabilities.tf32:
            self._npu.matmul.allow_hf32 = enabled
            self._npu.conv.allow_hf32 = enabled

    def versions(self) -> dict[str, str]:
        return {"torch_npu": self._vendor.__version__}

    def grad_scaler(self, **options: Any) -> torch.amp.GradScaler:
        return scaler_class(self._npu.amp.GradScaler)(**options)

    def kernel(self, name: str) -> Callable[..., Any] | None:
        return partial(KERNELS[name], self._vendor) if name in self.capabilities.fused_kernels else None

    def fused_optimizer(
        self, kernel: str, groups: list[dict[str, Any]], **options: Any
    ) -> torch.optim.Optimizer:
        if kernel != "npu-fused":
            return super().fused_optimizer(kernel, groups, **options)
        return FlatAdam(self._vendor, groups, **options)

    def _stream_module(self) -> ModuleType:
        return self._npu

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
        if not self._second_generation:
            return NotImplemented
        # The operator takes the lengths as Python numbers.
        return outside_graphs(self._fused_attention.packed)(
            q, k, v, lengths, key_lengths, causal, scale, dropout
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
        if (wider := v.shape[3] - k.shape[3]) > 0:
            # The kernel takes no values wider than its keys, and torch_npu would send them there too.
            q, k = (F.pad(part, (0, wider)) for part in (q, k))
        if self._second_generation and self._fused_attention.takes(q, k, v, mask, dropout):
            return self._fused_attention(q, k, v, mask, scale, dropout)
        return super()._attend(q, k, v, mask, scale, dropout)
