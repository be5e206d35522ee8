"""NVIDIA apex: its fused optimizers and, in releases up to 25.05, its data-parallel wrapper."""

from __future__ import annotations

from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.backends.capabilities import Library
from accel.errors import BackendError

if TYPE_CHECKING:
    import torch

_BUILD = "Build it from github.com/NVIDIA/apex with APEX_CPP_EXT=1 APEX_CUDA_EXT=1"


def probe() -> Library:
    """Tell from its files what the installed apex offers. An unrelated package shares the name."""
    spec = PathFinder.find_spec("apex")
    # A bare folder called apex, such as a source checkout, has no origin.
    if spec is None or spec.origin is None:
        return Library(problem="NVIDIA's apex is not installed")
    folder = Path(spec.origin).parent
    if not (spec.submodule_search_locations and (folder / "multi_tensor_apply").is_dir()):
        return Library(
            problem=f"the apex at {spec.origin} is not NVIDIA's, but an unrelated package. {_BUILD}"
        )
    lacks = {}
    if PathFinder.find_spec("amp_C") is None:
        lacks = dict.fromkeys(("apex-fused", "apex-lamb"), f"this apex has no compiled amp_C. {_BUILD}")
    if not (folder / "parallel" / "distributed.py").is_file():
        lacks["apex-ddp"] = "this apex has no apex.parallel, which NVIDIA removed after release 25.05"
    installed = next(iter(distributions(name="apex", path=[str(folder.parent)])), None)
    return Library(version=installed.version if installed else "unknown", lacks=lacks)


def fused_optimizer(
    rule: str,
    groups: list[dict[str, Any]],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    bias_correction: bool = True,
) -> torch.optim.Optimizer:
    """apex's kernel for "adamw", "adam" or "apex-lamb".

    It counts steps in group["step"], takes no empty group, and its `zero_grad` takes no arguments.
    """
    options = {"lr": lr, "betas": betas, "eps": eps, "bias_correction": bias_correction, "weight_decay": 0.0}
    if rule == "apex-lamb":
        # The engine clips, so apex must not. Its "off" is infinity: 0 wipes the gradients.
        return _build("apex-lamb", "optimizers", "FusedLAMB", groups, max_grad_norm=float("inf"), **options)
    if rule not in ("adamw", "adam"):
        raise BackendError(f"apex has no kernel with the maths of {rule}. Use --optimizer-kernel auto.")
    return _build("apex-fused", "optimizers", "FusedAdam", groups, adam_w_mode=rule == "adamw", **options)


def is_optimizer(optimizer: object) -> bool:
    return any(kind.__module__.startswith("apex.optimizers") for kind in type(optimizer).__mro__)


def distributed_data_parallel(module: torch.nn.Module, delay_allreduce: bool, message_size: int) -> Any:
    """apex's wrapper, which averages gradients over ranks. `message_size` counts elements.

    It has no `no_sync`: call `disable_allreduce()` and `enable_allreduce()` before the forward pass.
    """
    options = {"message_size": message_size, "delay_allreduce": delay_allreduce}
    return _build("apex-ddp", "parallel", "DistributedDataParallel", module, **options)


def _build(part: str, module: str, name: str, first: object, **options: Any) -> Any:
    problem = probe().why_not(part)
    if problem:
        raise BackendError(f"{part} cannot be used: {problem}.")
    try:
        if module == "optimizers":
            # apex swallows this error, and later says only that it "requires cuda extensions".
            import_module("amp_C")
        built = getattr(import_module(f"apex.{module}"), name)
    except Exception as error:  # Usually an extension compiled against another torch.
        raise BackendError(
            f"apex is installed but does not load ({type(error).__name__}: {error}). {_BUILD} against this "
            "torch, or do without it: --optimizer-kernel torch-fused, --engine ddp."
        ) from error
    return built(first, **options)
