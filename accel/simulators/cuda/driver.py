"""Replaces the kernels of torch's CUDA build. That happens once, and lasts as long as the process."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey

from accel.errors import BackendError
from accel.simulators import cuda
from accel.simulators.card import CARD
from accel.simulators.collectives import Collectives
from accel.simulators.cuda import attention, deepspeed, kernels
from accel.simulators.operators import find_operator
from accel.simulators.vendor_driver import VendorDriver

# By their numbers in nccl.h.
_NCCL_DTYPES = (
    "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2"
)
# These check and rearrange their arguments, and then call the kernels in `attention`.
_ATTENTION_FRONTS = [
    f"_scaled_dot_product_{kind}_attention{way}"
    for kind in ("flash", "efficient")
    for way in ("", "_backward")
]
_CONVOLUTIONS = ("aten::convolution", "aten::_convolution")
# Each asks cuDNN for a handle before it reaches any operator, and has a way without it.
_CUDNN_FIRST = [
    "aten::grid_sampler",
    *(
        f"aten::{cell}.{form}"
        for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form in ("input", "data")
    ),
]


@cache
def install() -> VendorDriver:
    stub, profile = cuda.stub(), cuda.profile()
    # On a machine with real GPUs, NVML would count those.
    torch.cuda._device_count_nvml = lambda: -1
    if not torch._C._cuda_getDeviceCount():
        raise BackendError(
            "torch has already found that this process has no GPU. Set ACCEL_BACKEND=sim-cuda and import "
            "accel before asking for one, or start the script with `accel launch --backend sim-cuda`"
        )
    CARD.configure("sim-cuda", "cuda", profile)
    # Newer builds have dropped the V100, but no compiled kernel runs here.
    built_for = torch.cuda.get_arch_list()
    torch.cuda.get_arch_list = lambda: list(dict.fromkeys([f"sm_{profile.generation}", *built_for]))
    # It rests on the driver's virtual memory, and changes no result.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")

    driver = VendorDriver("CUDA", stub)
    driver.register({**kernels.KERNELS, **attention.kernels(driver)}, _ATTENTION_FRONTS, _CONVOLUTIONS)
    driver.refuse_launches("SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA")
    # TorchScript would compile its fused operations for the card.
    torch._C._jit_override_can_fuse_on_gpu(False)
    for name in _CUDNN_FIRST:
        driver.replace(name, _without_cudnn(name), "CUDA", "AutogradCUDA")
    # Only `RNNBase.flatten_parameters` asks this.
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    stub.connect(Collectives(dict(enumerate(getattr(torch, name) for name in _NCCL_DTYPES.split()))))
    deepspeed.provide_kernels()
    return driver


def _without_cudnn(name: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        enabled = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(False)
        try:
            return find_operator(name)._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            torch._C._set_cudnn_enabled(enabled)

    return run
