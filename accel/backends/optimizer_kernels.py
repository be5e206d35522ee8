"""What each optimizer kernel computes and needs. The settings, the planner and the builder read it here."""

from dataclasses import dataclass
from typing import Literal

ADAM = ("adamw", "adam")
OPTIMIZERS = (*ADAM, "lamb", "bert-adam", "apex-lamb")


@dataclass(frozen=True)
class OptimizerKernel:
    """The defaults are what is assumed of a kernel that only a plug-in backend knows."""

    name: str
    # Who builds it. "backend" stands for `Accelerator.fused_optimizer`.
    library: Literal["accel", "torch", "apex", "deepspeed", "backend"] = "backend"
    # The optimizers whose maths it has, and those of them that it can run on a shard of a tensor.
    optimizers: tuple[str, ...] = ADAM
    on_shards: tuple[str, ...] = ()
    # Whether it updates state that is in host memory.
    on_host: bool = False
    # Bytes of temporaries for each parameter that it updates.
    temporaries: int = 0


_OWN = (*ADAM, "lamb", "bert-adam")
# accel's own, which runs everywhere.
MULTI_TENSOR = OptimizerKernel("multi-tensor", "accel", _OWN, on_shards=_OWN)
APEX_FUSED = OptimizerKernel("apex-fused", "apex", (*ADAM, "apex-lamb"), on_shards=ADAM)

# Of the kernels for host memory, the earlier is preferred.
OPTIMIZER_KERNELS = {
    kernel.name: kernel
    for kernel in (
        MULTI_TENSOR,
        OptimizerKernel("deepspeed-cpu", "deepspeed", on_shards=ADAM, on_host=True),
        OptimizerKernel("torch-fused", "torch", on_shards=ADAM, on_host=True),
        APEX_FUSED,
        OptimizerKernel("npu-fused", temporaries=12),
        OptimizerKernel("deepspeed-fused", "deepspeed", (*ADAM, "lamb"), on_shards=ADAM),
    )
}


def optimizer_kernel(name: str) -> OptimizerKernel:
    """The kernel of this name. One that is not listed is a backend's own."""
    return OPTIMIZER_KERNELS.get(name) or OptimizerKernel(name)
