"""NVIDIA GPUs, and AMD's through torch's ROCm build, which answers to the same calls."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.attention import sdpa_attention
from accel.backends.base import Accelerator
from accel.backends.cards import CUDA_VISIBLE_DEVICES as VISIBLE_DEVICES
from accel.backends.cards import cuda_capabilities
from accel.backends.cuda_attention import variable_length_attention
from accel.backends.packing import Lengths
from accel.backends.ranks import current_ranks
from accel.backends.selection import NoSuchHardware
from accel.errors import BackendError
from accel.masks import Mask

# The driver makes one node for each GPU, and a container gets only those it was given.
DEVICE_NODES = Path("/dev")
_TENSOR_CORES = (7, 0)
_BF16_CORES = (8, 0)
# AMD's capability says nothing of bf16, which came with CDNA (gfx908) and RDNA 3 (gfx11).
_AMD_WITHOUT_BF16 = re.compile(r"gfx([6-8]..|90[02469c]|10..)")


class CudaAccelerator(Accelerator):
    name = "cuda"
    device_type = "cuda"
    _runs_triton = True

    def __init__(self) -> None:
        _require_gpu()
        # The oldest card decides, whichever this rank takes. Asking makes no context on a card.
        oldest = min(range(torch.cuda.device_count()), key=_age_order)
        gpu, generation = torch.cuda.get_device_name(oldest), torch.cuda.get_device_capability(oldest)
        _require_kernels(gpu, generation)
        kind = _amd_target(oldest) or f"compute capability {generation[0]}.{generation[1]}"
        nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
        self._has_flash_attention = _has_bf16(oldest)
        self._kernels: dict[str, Callable[..., Tensor]] = {"rms_norm": _rms_norm}
        # Triton, in which Liger is written, needs tensor cores.
        has_triton = self._runs_triton and generation >= _TENSOR_CORES and find_spec("triton")
        has_liger = has_triton and find_spec("liger_kernel")
        if has_liger:
            self._kernels |= import_module("accel.backends.liger").KERNELS
        # torch.cuda.is_bf16_supported() is also true where bf16 is only emulated.
        self.capabilities = replace(
            cuda_capabilities(f"{gpu} ({kind})", bf16=_has_bf16(oldest)),
            native_fp16=generation >= _TENSOR_CORES,
            tf32=generation >= _BF16_CORES and not torch.version.hip,
            collective_backend="nccl" if nccl else "gloo",
            fused_kernels=frozenset(self._kernels),
            kernel_library="Liger and torch" if has_liger else "torch",
            compile=generation >= _TENSOR_CORES,
        )

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def set_device(self, index: int) -> None:
        if not 0 <= index < self.device_count():
            raise BackendError(
                f"There is no GPU {index}: this process sees {self.device_count()}, numbered from 0, and is "
                f"one of {current_ranks().local_world_size} on this machine. Start no more processes than "
                f"GPUs, or list more in {VISIBLE_DEVICES}."
            )
        torch.cuda.set_device(index)

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def memory_allocated(self) -> int:
        return torch.cuda.memory_allocated()

    def max_memory_allocated(self) -> int:
        return torch.cuda.max_memory_allocated()

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.current_device()).total_memory

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def seed_device(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def get_rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.current_device())

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.current_device())

    def set_tf32(self, enabled: bool) -> None:
        # After a write to the newer fp32_precision, torch raises in any library that reads these flags.
        torch.backends.cuda.matmul.allow_tf32 = enabled
        torch.backends.cudnn.allow_tf32 = enabled

    def versions(self) -> dict[str, str]:
        if torch.version.hip:
            return {"ROCm": torch.version.hip}
        found = {"CUDA": str(torch.version.cuda)}
        if self.capabilities.collective_backend == "nccl":
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return found

    def kernel(self, name: str) -> Callable[..., Any] | None:
        return self._kernels.get(name)

    def _stream_module(self) -> ModuleType:
        return torch.cuda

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
        if not q.is_cuda:
            return NotImplemented
        options = causal, scale, dropout, self._has_flash_attention
        return variable_length_attention(q, k, v, lengths, key_lengths, *options)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
        q_len, k_len = q.shape[2], k.shape[2]
        plain_square = not mask.needs_tensor and (not mask.is_causal or q_len == k_len)
        half = q.dtype.itemsize == 2 or torch.is_autocast_enabled(q.device.type)
        if q.shape[1] != k.shape[1] and not (plain_square and half and self._has_flash_attention):
            # Only flash attention shares key heads. Elsewhere torch would fall back to whole score matrices.
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        if mask.needs_tensor or plain_square or q_len > k_len:
            return sdpa_attention(q, k, v, mask, scale, dropout)
        from torch.nn.attention.bias import causal_lower_right  # Loads torch's compiler, which is slow.

        if torch.is_autocast_enabled(q.device.type):
            # This path calls the kernels directly, past autocast.
            q, k, v = (part.to(torch.get_autocast_dtype(q.device.type)) for part in (q, k, v))
        aligned = causal_lower_right(q_len, k_len)
        return F.scaled_dot_product_attention(q, k, v, aligned, dropout_p=dropout, scale=scale)


def _amd_target(index: int) -> str | None:
    if not torch.version.hip:
        return None
    return torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]


def _has_bf16(index: int) -> bool:
    if target := _amd_target(index):
        return not _AMD_WITHOUT_BF16.fullmatch(target)
    return torch.cuda.get_device_capability(index) >= _BF16_CORES


def _age_order(index: int) -> tuple[bool, tuple[int, int]]:
    return _has_bf16(index), torch.cuda.get_device_capability(index)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # With mixed dtypes torch warns and leaves its fused kernel.
    return F.rms_norm(x, weight.shape, weight, eps) if x.dtype == weight.dtype else NotImplemented


def _require_gpu() -> None:
    built_for_gpus = torch.version.cuda or torch.version.hip
    # Another vendor's plug-in may answer in torch.cuda's place, as Ascend's transfer_to_npu does.
    answered_by_plug_in = str(getattr(torch.cuda.is_available, "__module__", "")).startswith("torch_")
    # torch gives the cause, such as a driver that is too old, only as a warning.
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not answered_by_plug_in and torch.cuda.is_available():
            return
    visible = os.environ.get(VISIBLE_DEVICES)
    if visible is not None and visible.strip() in ("", "-1"):
        raise NoSuchHardware(f"{VISIBLE_DEVICES}={visible!r} hides every GPU")
    if not any(DEVICE_NODES.glob("nvidia[0-9]*")) and not said:
        raise NoSuchHardware("no NVIDIA GPU found")
    if not built_for_gpus:
        raise BackendError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch, or set ACCEL_BACKEND=cpu"
        )
    cause = " ".join(str(said[0].message).split()) if said else "it finds no device"
    check = "nvidia-smi" if visible is None else f"{VISIBLE_DEVICES}={visible!r} against nvidia-smi"
    raise BackendError(
        f"torch {torch.__version__} cannot use this machine's GPU: {cause.rstrip('.')}. "
        f"Check {check}, or set ACCEL_BACKEND=cpu"
    )


def _require_kernels(gpu: str, generation: tuple[int, int]) -> None:
    """torch calls a card available even when the build has dropped its generation, and fails on first use."""
    if torch.version.hip:
        return
    # Entries read "sm_80", "sm_90a" or "compute_120".
    built = [divmod(int(name.partition("_")[2].rstrip("af")), 10) for name in torch.cuda.get_arch_list()]
    if built and generation < min(built):
        raise BackendError(
            f"{gpu} has compute capability {generation[0]}.{generation[1]}, and torch {torch.__version__} "
            f"has kernels only from {min(built)[0]}.{min(built)[1]}. Install a torch build for an older CUDA"
        )
