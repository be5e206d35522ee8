"""Memory savers, applied to any model before an engine wraps it.

Each replaces the `forward` of some module objects, so parameters, their names and module hooks stay put.
"""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from accel.backends.base import Accelerator
from accel.parallel.calls import Forward, wrap_call
from accel.parallel.tiles import is_plain_linear, is_position_wise, linear_in_tiles
from accel.parallel.torch_internals import checkpoint
from accel.plan.settings import Settings

# The first Transformers whose own checkpointing can be told not to be reentrant.
_TAKES_CHECKPOINT_OPTIONS = Version("4.35")
# ZeRO 3 empties a frozen weight between recomputing and using it, which torch takes for a change of shape;
# and it releases weights in hooks that stopping a recomputation early would skip.
_ZERO_3_OPTIONS = {"determinism_check": "none", "early_stop": False}


def apply_savers(model: nn.Module, settings: Settings, hw: Accelerator) -> list[str]:
    """Apply --tile-linear, --checkpoint-activations and --offload-activations in place, and say how."""
    changes = []
    options = {"use_reentrant": False, **(_ZERO_3_OPTIONS if settings.zero == 3 else {})}
    if settings.tile_linear > 1:
        _tile(model, settings.tile_linear, options)
        changes.append(f"Linear layers and MLPs compute in {settings.tile_linear} tiles.")
    if settings.checkpoint_activations:
        _checkpoint(model, options)
        changes.append(
            "Blocks are recomputed in the backward pass. A Transformers model has its own gradient "
            "checkpointing turned on, or else use_cache turned off."
        )
    if settings.offload_activations and not hw.capabilities.host_memory:
        wrap_call(model, _offloaded, hw.capabilities.pinned_memory)
        changes.append("Saved activations wait in host memory.")
    return changes


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost repeated modules that hold parameters: a list's members, and a sequence's repeats."""
    children = [child for child in model.children() if _has_parameters(child)]
    kinds = Counter(map(type, children))
    blocks: list[nn.Module] = []
    for child in children:
        repeats = isinstance(model, nn.ModuleList) or (
            isinstance(model, nn.Sequential) and kinds[type(child)] > 1
        )
        is_called = type(child).forward is not nn.Module.forward
        blocks += [child] if repeats and is_called else find_blocks(child)
    return list(dict.fromkeys(blocks))


def _for_zero_3(options: dict[str, Any]) -> bool:
    return options.items() >= _ZERO_3_OPTIONS.items()


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _checkpoint(model: nn.Module, options: dict[str, Any]) -> None:
    covered: set[nn.Module] = set()
    for module in model.modules():
        if module not in covered and _checkpoint_transformers(module, options):
            covered.update(module.modules())
    for block in find_blocks(model):
        # A single layer keeps only its input anyway.
        if covered.isdisjoint(block.modules()) and next(block.children(), None) is not None:
            wrap_call(block, _recomputed, options)
            covered.update(block.modules())
    for module in model.modules():
        is_chain = type(module).forward is nn.Sequential.forward
        if is_chain and covered.isdisjoint(module.modules()) and len(_segments(module)) > 1:
            wrap_call(module, _in_segments, options)
            covered.update(module.modules())
    if not covered:
        warnings.warn(
            f"{type(model).__name__} has no repeated blocks, so checkpoint_activations recomputes it whole, "
            "which saves little. Put its layers in an nn.ModuleList or nn.Sequential.",
            stacklevel=4,
        )
        wrap_call(model, _recomputed, options)


def _checkpoint_transformers(model: Any, options: dict[str, Any]) -> bool:
    """Turn on a Transformers model's own checkpointing, where it has one that is not reentrant."""
    modelling = sys.modules.get("transformers.modeling_utils")
    if modelling is None or not isinstance(model, modelling.PreTrainedModel):
        return False
    version = Version(sys.modules["transformers"].__version__)
    has_its_own = (
        version.release >= _TAKES_CHECKPOINT_OPTIONS.release and model.supports_gradient_checkpointing
    )
    # Theirs reruns a block's hooks, in which ZeRO 3 would release the weights that the backward is using.
    if has_its_own and not _for_zero_3(options):
        renamed = getattr(model, "activation_checkpointing_enable", None)
        (renamed or model.gradient_checkpointing_enable)(options)
        return True
    # Our recomputation would add each block's keys to the cache a second time.
    model.config.use_cache = False
    return False


def _recompute(module: nn.Module, function: Callable[[Any], Any], value: Any, options: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return function(value)
    norms = [inner for inner in module.modules() if getattr(inner, "track_running_stats", False)]
    if norms:
        options = {**options, "context_fn": lambda: (nullcontext(), _scratch_buffers(norms))}
    if _for_zero_3(options):
        function = partial(_recomputed_first, function)
    return checkpoint(function, value, **options)


def _recomputed_first(function: Callable[[Any], Any], value: Any) -> Any:
    """End in a product, whose backward sets off the recomputation before any layer's has begun.

    Under ZeRO 3, a layer recomputed from inside its own backward releases the weight that it is using.
    """
    output = function(value)
    return output * output.new_ones(()) if isinstance(output, Tensor) else output


@contextmanager
def _scratch_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """Keep a recomputation from counting its batch into running statistics again."""
    real = [
        (module, name, buffer) for module in modules for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in real:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in real:
            setattr(module, name, buffer)


def _recomputed(
    module: nn.Module, forward: Forward, options: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    # Checkpointing finds the device's generator and autocast state, and offload the input, by this argument.
    if args:
        rest = args[1:]
        return _recompute(module, lambda first: forward(first, *rest, **kwargs), args[0], options)
    return _recompute(module, lambda named: forward(**named), kwargs, options)


def _segments(chain: Any) -> list[list[nn.Module]]:
    """About √n runs of layers. Each starts at one with weights: an activation may overwrite its input."""
    starts = [index for index, layer in enumerate(chain) if _has_parameters(layer)]
    starts = starts[:: math.isqrt(len(starts)) or 1]
    layers = list(chain)
    return [
        layers[start:end] for start, end in zip([0, *starts[1:]], [*starts[1:], len(layers)], strict=True)
    ]


def _in_segments(chain: nn.Module, forward: Forward, options: dict[str, Any], /, input: Any) -> Any:
    for segment in _segments(chain):
        input = _recompute(chain, nn.Sequential(*segment), input, options)
    return input


def _offloaded(module: nn.Module, forward: Forward, pinned: bool, /, *args: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(partial(_to_host, pinned), _from_host):
        return forward(*args, **kwargs)


def _to_host(pinned: bool, tensor: Tensor) -> tuple[Tensor, torch.device]:
    # A weight stays on the device regardless, and sharded engines refill that very object.
    if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
        return tensor, tensor.device
    if tensor.device.type == "cpu" or _is_distributed(tensor) or tensor.is_sparse or 0 in tensor.stride():
        return tensor.detach(), tensor.device
    host = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
    return host.copy_(tensor.detach(), non_blocking=pinned), tensor.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = packed
    return tensor if tensor.device == device else tensor.to(device, non_blocking=True)


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _tile(model: nn.Module, tiles: int, options: dict[str, Any]) -> None:
    covered: set[nn.Module] = set()
    for module in model.modules():
        if module not in covered and is_position_wise(module):
            wrap_call(module, _in_token_tiles, tiles, options)
            covered.update(module.modules())
        elif module not in covered and is_plain_linear(module):
            wrap_call(module, _in_output_tiles, tiles)
            covered.add(module)
    if not covered:
        warnings.warn(f"tile_linear has no effect: {type(model).__name__} has no linear layer.", stacklevel=4)


def _in_token_tiles(
    module: nn.Module, forward: Forward, tiles: int, options: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """An MLP's wide middle exists for one tile of tokens at a time, in the backward pass too."""
    if kwargs or len(args) != 1 or args[0].dim() < 2:
        return forward(*args, **kwargs)
    # Always `tiles` calls, empty ones included: sharded ranks must agree on them.
    parts = args[0].flatten(0, -2).tensor_split(tiles)
    output = torch.cat([_recompute(module, forward, part, options) for part in parts])
    return output.view(*args[0].shape[:-1], output.shape[-1])


def _in_output_tiles(layer: nn.Linear, forward: Forward, tiles: int, /, input: Tensor) -> Tensor:
    if _is_distributed(layer.weight):
        return forward(input)  # Tensor parallelism has already cut it.
    return linear_in_tiles(input, layer.weight, layer.bias, tiles)
