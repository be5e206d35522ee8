"""What each generation of card can do, without torch: for the adapters, and for `accel plan --for`."""

from accel.backends.capabilities import Capabilities

CUDA_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_ATTENTION = frozenset({"attention", "packed_attention"})
_NO_FUSED_ADAM = "torch_npu has a kernel only for torch's fused AdamW, and would run Adam on the host"


def cuda_capabilities(hardware: str, *, bf16: bool) -> Capabilities:
    """A GPU with tensor cores. `bf16` is true from Ampere on, which also brought TF32."""
    return Capabilities(
        hardware=hardware,
        native_bf16=bf16,
        native_fp16=True,
        tf32=bf16,
        collective_backend="nccl",
        visible_devices_variable=CUDA_VISIBLE_DEVICES,
        fused_kernels=frozenset({"rms_norm"}),
        optimizer_kernels=("apex-fused", "torch-fused", "deepspeed-fused"),
        pinned_memory=True,
        compile=True,
        fused_grad_scale=True,
        attention_kernels=_ATTENTION,
        kernel_library="torch",
        traceable_kernels=True,
    )


def npu_capabilities(hardware: str, *, bf16: bool) -> Capabilities:
    """An Ascend card. `bf16` is true for the second generation."""
    dtypes = frozenset({"fp32", "fp16", "bf16"} if bf16 else {"fp32", "fp16"})
    return Capabilities(
        hardware=hardware,
        dtypes=dtypes,
        native_bf16=bf16,
        native_fp16=True,
        tf32=bf16,
        mask_format="bool-hide",
        collective_backend="hccl",
        collective_dtypes=dtypes,
        visible_devices_variable="ASCEND_RT_VISIBLE_DEVICES",
        overflow="inf" if bf16 else "saturate",
        fused_kernels=frozenset({"rms_norm", "swiglu", "rotary"} if bf16 else {"rms_norm"}),
        # torch_npu runs torch's fused AdamW on second-generation cards, with no second copy of gradients.
        optimizer_kernels=("torch-fused", "npu-fused") if bf16 else ("npu-fused",),
        unsupported_optimizers={"torch-fused adam": _NO_FUSED_ADAM},
        pinned_memory=True,
        attention_kernels=_ATTENTION if bf16 else frozenset(),
        kernel_library="torch_npu",
        traceable_kernels=True,
    )
