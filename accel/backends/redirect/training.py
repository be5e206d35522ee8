"""Redirects autocast, the gradient scaler, data loaders, generators and distributed training."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from accel.backends.redirect.devices import Target
from accel.backends.redirect.patches import Patches

Arguments = dict[str, Any]


def redirect_training(patches: Patches, target: Target) -> None:
    _redirect_autocast(patches, target)
    _redirect_scaler(patches, target)
    _redirect_data_parallel(patches, target)
    if dist.is_available():
        _redirect_distributed(patches, target)

    def unpinned(given: Arguments) -> None:
        if given.get("pin_memory") and not target.hw.capabilities.pinned_memory:
            patches.uses["pinned memory"] += 1
            given["pin_memory"] = False

    def generator(device: Any = "cpu") -> torch.Generator:
        translated = target.translate(device)
        if translated is not device:
            patches.uses["torch.Generator"] += 1
        return torch.Generator(translated)

    def fork_on_target(given: Arguments) -> None:
        if given.get("device_type") in (None, "cuda"):
            given["device_type"] = target.hw.device_type
            # The host's generator is forked in any case.
            if target.hw.device_type == "cpu":
                given["devices"] = []
            elif given.get("devices"):
                given["devices"] = [target.real_index(target.index(each)) for each in given["devices"]]

    patches.replace(DataLoader, "__init__", _rewriting(DataLoader.__init__, unpinned))
    patches.overlay(torch, {"Generator": generator}, counted=False)
    patches.overlay(torch.random, {"fork_rng": _rewriting(torch.random.fork_rng, fork_on_target)})


def _rewriting(function: Callable[..., Any], rewrite: Callable[[Arguments], None]) -> Callable[..., Any]:
    """`function`, after `rewrite` has changed its arguments by name, however they were passed."""
    signature = inspect.signature(function)

    @wraps(function)
    def rewritten(*args: Any, **options: Any) -> Any:
        bound = signature.bind(*args, **options)
        rewrite(bound.arguments)
        return function(*bound.args, **bound.kwargs)

    return rewritten


def _redirect_autocast(patches: Patches, target: Target) -> None:
    hw = target.hw

    def on_target(given: Arguments) -> None:
        if not str(given["device_type"]).startswith("cuda"):
            return
        patches.uses["autocast"] += 1
        # CUDA's default is fp16, which the script's scaler expects. The host's is bf16.
        dtype = given.get("dtype") or torch.float16
        given.update(device_type=hw.device_type, dtype=dtype)
        if given.get("enabled", True) and dtype == torch.bfloat16 and not hw.is_bf16_supported():
            hw.autocast("bf16")  # Raises, with the fix.

    def retype(given: Arguments) -> None:
        if given.get("device_type") == "cuda":
            given["device_type"] = hw.device_type

    def for_target(query: Callable[[str], Any]) -> Callable[..., Any]:
        return lambda device_type="cuda": query(hw.device_type if device_type == "cuda" else device_type)

    patches.replace(torch.autocast, "__init__", _rewriting(torch.autocast.__init__, on_target))
    for name in ("custom_fwd", "custom_bwd"):
        patches.replace(torch.amp, name, _rewriting(getattr(torch.amp, name), retype))
    queries = {
        name: for_target(getattr(torch, name)) for name in ("is_autocast_enabled", "get_autocast_dtype")
    }
    patches.overlay(torch, queries, counted=False)


def _redirect_data_parallel(patches: Patches, target: Target) -> None:
    """DataParallel copies between GPUs with CUDA's own calls, so here it runs the batch on one device."""

    def __init__(
        wrapper: Any, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        patches.uses["DataParallel (runs on one device)"] += 1
        nn.Module.__init__(wrapper)
        wrapper.src_device_obj = target.device(device_ids[0] if device_ids else None)
        wrapper.module, wrapper.device_ids, wrapper.dim = module.to(wrapper.src_device_obj), [], dim

    def forward(wrapper: Any, *args: Any, **options: Any) -> Any:
        args, options = tree_map_only(Tensor, lambda x: x.to(wrapper.src_device_obj), (args, options))
        return wrapper.module(*args, **options)

    patches.replace(nn.DataParallel, "__init__", __init__)
    patches.replace(nn.DataParallel, "forward", forward)


def _redirect_scaler(patches: Patches, target: Target) -> None:
    build = torch.amp.GradScaler.__init__
    signature = inspect.signature(build)

    @wraps(build)
    def __init__(scaler: Any, *args: Any, **options: Any) -> None:
        given = dict(signature.bind(scaler, *args, **options).arguments)
        del given["self"]
        if not str(given.pop("device", "cuda")).startswith("cuda"):
            return build(scaler, *args, **options)
        patches.uses["GradScaler"] += 1
        # The backend's own scaler knows how its hardware overflows. A script's subclass keeps its class.
        made = target.hw.grad_scaler(**given)
        vars(scaler).update(vars(made))
        if type(scaler) in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
            scaler.__class__ = type(made)

    patches.replace(torch.amp.GradScaler, "__init__", __init__)


def _redirect_distributed(patches: Patches, target: Target) -> None:
    hw = target.hw
    # Without a device of their own, ranks have no device index to give.
    on_host = hw.device_type == "cpu"

    def other_backend(given: Arguments) -> None:
        if "nccl" in str(given.get("backend")).lower():
            patches.uses["nccl"] += 1
            given["backend"] = hw.process_group_backend()
        # It only makes nccl connect early.
        given.pop("device_id", None)

    def without_devices(given: Arguments) -> None:
        if hw.capabilities.shared_device:
            given.pop("device_ids", None)

    def ddp_devices(given: Arguments) -> None:
        if given.get("device_ids"):
            patches.uses["DistributedDataParallel(device_ids=)"] += 1
            given["device_ids"] = None if on_host else [target.device(each) for each in given["device_ids"]]
        if given.get("output_device") is not None:
            given["output_device"] = None if on_host else target.device(given["output_device"])

    replacements = {
        "init_process_group": _rewriting(dist.init_process_group, other_backend),
        "new_group": _rewriting(dist.new_group, other_backend),
        "barrier": _rewriting(dist.barrier, without_devices),
        "is_nccl_available": lambda: True,
    }
    patches.overlay(dist, replacements, counted=False)
    patches.replace(
        DistributedDataParallel, "__init__", _rewriting(DistributedDataParallel.__init__, ddp_devices)
    )
