"""Facts about hardware and libraries, as plain data that the planner reads without loading torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Capabilities:
    """What one backend's devices can do. Dtypes are named fp64, fp32, bf16 and fp16.

    Example:
        ```python
        capabilities = accel.Capabilities(hardware="Toy 1", dtypes=frozenset({"fp32", "fp16"}))
        ```
    """

    # What reasons call the hardware: "Tesla V100 (compute capability 7.0)".
    hardware: str
    dtypes: frozenset[str] = frozenset({"fp64", "fp32", "bf16", "fp16"})
    # Native: computed in hardware, faster than fp32. A dtype that is listed but not native is emulated.
    native_bf16: bool = False
    native_fp16: bool = False
    tf32: bool = False
    mask_format: str = "additive"
    collective_backend: str = "gloo"
    collective_dtypes: frozenset[str] = frozenset({"fp64", "fp32", "bf16", "fp16"})
    visible_devices_variable: str | None = None
    # "inf", or "saturate" where a result too large for fp16 becomes the largest finite value.
    overflow: str = "inf"
    # Names that `Accelerator.kernel` answers to.
    fused_kernels: frozenset[str] = frozenset()
    # Optimizer kernels that suit these devices, best first. One that needs a library may still be missing.
    optimizer_kernels: tuple[str, ...] = ()
    # Engine name, or "pipeline" or "tensor-parallel", to the reason it cannot run here.
    unsupported_engines: Mapping[str, str] = field(default_factory=dict, hash=False)
    # Whether device memory is the host's, shared by all local ranks.
    host_memory: bool = False
    # Whether any number of ranks can run whatever the device count.
    shared_device: bool = False
    pinned_memory: bool = False
    compile: bool = False
    simulated: bool = False
    # Whether torch's fused Adam divides gradients by its `grad_scale`. Ascend's takes it and never reads it.
    fused_grad_scale: bool = False
    # An optimizer kernel and a rule, as in "torch-fused adam", to the reason that pair cannot run here.
    unsupported_optimizers: Mapping[str, str] = field(default_factory=dict, hash=False)
    # On a simulator, what runs above the kernels: the vendor's own software, or a stand-in and why.
    simulation: str | None = None
    # Of "attention" and "packed_attention", those for which the backend has a kernel of its own.
    attention_kernels: frozenset[str] = frozenset()
    # Whose code those and `fused_kernels` are, for the plan: "torch_npu". None means the backend's own.
    kernel_library: str | None = None
    # Whether `torch.compile` can trace the kernels. Those of another device run between its graphs.
    traceable_kernels: bool = False


@dataclass(frozen=True)
class Library:
    """An optional vendor library, as told from its files."""

    version: str | None = None
    # Why none of it can be used, with the fix. None when it can.
    problem: str | None = None
    # A part of it (an optimizer kernel, an engine, a precision) to the reason that part cannot be used.
    lacks: Mapping[str, str] = field(default_factory=dict, hash=False)

    def why_not(self, part: str) -> str | None:
        return self.problem or self.lacks.get(part)
