"""DeepSpeed as a library: whether it is there, how to load it for our backend, and its optimizer kernels."""

import os
import shutil
import sys
import warnings
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from accel.backends.capabilities import Capabilities, Library
from accel.backends.ranks import current_ranks
from accel.errors import BackendError

if TYPE_CHECKING:
    from torch.optim import Optimizer

# The engine reads DeepSpeed's partitions, whose layout is not a public interface.
_SUPPORTED_SERIES = (0, 20)
_INSTALL = 'pip install "deepspeed==0.20.*" ninja'
_DEVICE_TYPES = ("cuda", "npu", "cpu", "xpu", "hpu", "mlu", "sdaa")


def probe(capabilities: Capabilities, device_type: str) -> Library:
    """What DeepSpeed can do on this backend, found without importing it."""
    try:
        version = metadata.version("deepspeed") if find_spec("deepspeed") else None
    except (metadata.PackageNotFoundError, ValueError):
        version = None
    if version is None:
        return Library(problem=f"DeepSpeed is not installed ({_INSTALL})")
    if Version(version).release[:2] != _SUPPORTED_SERIES:
        return Library(version, f"DeepSpeed {version} is installed, and accel drives 0.20 ({_INSTALL})")
    if reason := capabilities.unsupported_engines.get("deepspeed"):
        return Library(version, reason)
    if device_type not in _DEVICE_TYPES:
        return Library(version, f"DeepSpeed cannot drive {capabilities.hardware}")
    lacks = {}
    if device_type == "cpu" and not _cpu_has_fp16():
        lacks["fp16"] = "DeepSpeed refuses fp16 on a CPU without fp16 instructions"
    if capabilities.simulated:
        lacks["deepspeed-cpu"] = lacks["deepspeed-fused"] = "DeepSpeed builds it with the real card's toolkit"
    elif not (shutil.which("c++") and _ninja_folder()):
        reason = "DeepSpeed compiles this kernel on first use, and needs ninja and a C++ compiler"
        lacks["deepspeed-cpu"] = lacks["deepspeed-fused"] = reason
    elif device_type != "cuda":
        lacks["deepspeed-fused"] = "DeepSpeed's FusedAdam and FusedLamb are CUDA kernels"
    elif not (shutil.which("nvcc") or os.environ.get("CUDA_HOME")):
        lacks["deepspeed-fused"] = "DeepSpeed compiles this kernel on first use, and there is no nvcc"
    return Library(version, lacks=lacks)


def load(device_type: str) -> ModuleType:
    """Import DeepSpeed for our device type. Left to itself it picks one at import."""
    if ninja := _ninja_folder():
        os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*os.get_exec_path(), ninja]))
    chosen = os.environ.get("DS_ACCELERATOR")
    os.environ["DS_ACCELERATOR"] = device_type
    try:
        import deepspeed

        driving = deepspeed.get_accelerator().device_name()
    except Exception as error:
        raise BackendError(
            f"DeepSpeed fails to load ({error}). Reinstall it, or use --engine fsdp."
        ) from error
    finally:
        # accel reads this variable too, so it must keep saying what the user said.
        os.environ.pop("DS_ACCELERATOR")
        os.environ.update({"DS_ACCELERATOR": chosen} if chosen is not None else {})
    if driving != device_type:
        raise BackendError(
            f"DeepSpeed was already imported for {driving}, and accel runs on {device_type}. "
            f"Set DS_ACCELERATOR={device_type} before the script starts."
        )
    skip_compiling_collectives()
    # It calls collectives by names that torch has deprecated, which would print at every layer.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


def skip_compiling_collectives() -> None:
    """Its shared-memory collective serves inference only, and takes over a minute to compile."""
    getattr(sys.modules["deepspeed"].ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False


def fused_optimizer(
    kernel: str, rule: str, groups: list[dict[str, Any]], device_type: str, **options: Any
) -> Any:
    """`kernel` is "deepspeed-fused" or "deepspeed-cpu"; `rule` is "adamw", "adam" or "lamb"."""
    operators = load(device_type).ops
    if rule == "lamb":
        return operators.lamb.FusedLamb(groups, **options)
    if kernel == "deepspeed-cpu":
        return operators.adam.DeepSpeedCPUAdam(groups, adamw_mode=rule == "adamw", **options)
    return operators.adam.FusedAdam(groups, adam_w_mode=rule == "adamw", **options)


def use_device(index: int | None) -> None:
    """DeepSpeed takes the local rank for its device's index, at start-up and again during training.

    They differ where a scheduler shows each task only its own device. `index` is None on the host.
    """
    if index is None:
        os.environ.setdefault("LOCAL_RANK", str(current_ranks().local_rank))
        return
    os.environ["LOCAL_RANK"] = str(index)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        # It asserts that the two agree.
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(index)


def is_fused_adam(optimizer: object) -> bool:
    return any(kind.__module__ == "deepspeed.ops.adam.fused_adam" for kind in type(optimizer).__mro__)


def count_steps_by_group(fused_adam: "Optimizer") -> None:
    """FusedAdam counts a group's steps in its last tensor that has a gradient, which can change."""

    def hand_out(optimizer: "Optimizer", *_: object) -> None:
        for group in optimizer.param_groups:
            for state in filter(None, map(optimizer.state.get, group["params"])):
                state["step"] = group.get("step", 0)

    def count(optimizer: "Optimizer", *_: object) -> None:
        for group in optimizer.param_groups:
            group["step"] = group.get("step", 0) + 1

    fused_adam.register_step_pre_hook(hand_out)
    fused_adam.register_step_post_hook(count)


def whole_shape(parameter: Any) -> tuple[int, ...] | None:
    """The shape of a parameter that `zero.Init` has partitioned; None for any other."""
    return tuple(parameter.ds_shape) if hasattr(parameter, "ds_shape") else None


def _ninja_folder() -> str | None:
    # A virtual environment that was never activated has it beside the interpreter.
    ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    return str(Path(ninja).parent) if ninja else None


def _cpu_has_fp16() -> bool:
    import torch

    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
