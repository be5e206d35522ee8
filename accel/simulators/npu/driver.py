"""Replaces the kernels of the real torch_npu. That happens once, and lasts as long as the process."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch._C import DispatchKey

from accel.simulators import npu
from accel.simulators.card import CARD
from accel.simulators.collectives import Collectives
from accel.simulators.npu import attention, kernels
from accel.simulators.npu.checks import refuse_cuda, watch_fused_optimizers
from accel.simulators.operators import base_name, find_operator, registered
from accel.simulators.vendor_driver import VendorDriver

# By their numbers in hccl_types.h.
_HCCL_DTYPES = "int8 int16 int32 float16 float32 int64 uint64 uint8 uint16 uint32 float64 bfloat16"
# These only choose among other operators, so the vendor's choice stands.
_CHOOSERS = ("scaled_dot_product_attention", "contiguous", "_copy_from_and_resize", "_pack_padded_sequence")
# It pads its rows by a direct call, which the stub answers only in its prebuilt form.
_GATHER = "c10d::allgather_"


@cache
def install() -> VendorDriver:
    stub = npu.stub()
    import_module("torch_npu")
    CARD.configure("sim-npu", "npu", npu.profile())
    driver = VendorDriver("PrivateUse1", stub)
    own_autograd = [name for name in registered("AutogradPrivateUse1") if name.startswith("aten::")]
    driver.register(
        {**kernels.TORCH_KERNELS, **kernels.VENDOR_KERNELS, **attention.kernels(driver)}, _CHOOSERS
    )
    # The vendor differentiates these through kernels of its own, such as `matmul_backward`.
    for name in own_autograd:
        if base_name(name) not in (*_CHOOSERS, "_thnn_fused_gru_cell", "matmul_backward"):
            driver.replace(name, _torchs_autograd(name), "AutogradPrivateUse1", with_keyset=True)
    # Its batch sizes stay on the host.
    driver.replace("aten::_pack_padded_sequence", _torchs("aten::_pack_padded_sequence"))
    driver.replace(_GATHER, _with_prebuilt_kernels(_GATHER), with_keyset=True)
    stub.connect(Collectives(dict(enumerate(getattr(torch, name) for name in _HCCL_DTYPES.split()))))
    refuse_cuda()
    watch_fused_optimizers()
    return driver


def _torchs_autograd(name: str) -> Callable[..., Any]:
    return torch.library.get_kernel(name, "AutogradCPU").call_boxed


def _torchs(name: str) -> Callable[..., Any]:
    return lambda *args: find_operator(name)._op_dk(DispatchKey.CompositeExplicitAutograd, *args)


def _with_prebuilt_kernels(name: str) -> Callable[..., Any]:
    vendors, options = torch.library.get_kernel(name, "PrivateUse1"), import_module("torch_npu").npu

    def run(*args: Any, **kwargs: Any) -> Any:
        compiles_online = not options.is_jit_compile_false()
        options.set_compile_mode(jit_compile=False)
        try:
            return vendors.call_boxed(*args, **kwargs)
        finally:
            options.set_compile_mode(jit_compile=compiles_online)

    return run


def switch_card() -> None:
    """Follow the environment to another profile. The vendor's library reads its card's name only once."""
    library, profile = import_module("torch_npu")._C, npu.profile()
    if profile.generation != CARD.profile.generation:
        _attend_by_generation()
    torch.npu.empty_cache()  # type: ignore[attr-defined]
    CARD.configure("sim-npu", "npu", profile)
    npu.stub().configure(profile)
    library._npu_is_bf16_supported = lambda: profile.has_bf16
    library._npu_is_support_inf_nan = lambda: not profile.saturates
    torch.npu.get_device_name = lambda device_name=None: profile.device_name  # type: ignore[attr-defined]


@cache
def _attend_by_generation() -> None:
    """The first generation has no fused attention, which the vendor's choice would still take."""
    name = "aten::scaled_dot_product_attention"
    vendors = torch.library.get_kernel(name, "AutogradPrivateUse1")

    def attend(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if CARD.profile.generation > 1:
            return vendors.call_boxed(keys, *args, **kwargs)
        return find_operator(name)._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    install().replace(name, attend, "AutogradPrivateUse1", "PrivateUse1", with_keyset=True)
