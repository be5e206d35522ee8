"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from packaging.version import Version
from torch import nn

from accel.parallel.blocks import has_parameters
from accel.parallel.calls import Call, extend_class, wrap_call
from accel.parallel.inferred import transformers_models
from accel.torch_internals import checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The first Transformers whose own checkpointing can be told not to be reentrant.
_TAKES_CHECKPOINT_OPTIONS = Version("4.35")


class Recomputation:
    """How a module is run again. An engine whose hooks must not run twice has a subclass."""

    options: ClassVar[dict[str, Any]] = {"use_reentrant": False}
    reruns_hooks = True

    def wrap(self, module: nn.Module, wrapper: Call, *arguments: Any) -> None:
        wrap_call(module, wrapper, *arguments)

    def run(self, module: nn.Module, function: Callable[[Any], Any], value: Any) -> Any:
        """`function(value)`, which computes with `module`."""
        if not torch.is_grad_enabled():
            return function(value)
        options = self.options
        if _running_norms(module):
            options = {**options, "context_fn": lambda: (nullcontext(), scratch_statistics(module))}
        return checkpoint(function, value, **options)


def recompute_blocks(model: nn.Module, blocks: list[nn.Module], recomputation: Recomputation) -> None:
    covered: set[nn.Module] = set()
    for pretrained in transformers_models(model).values():
        if _enable_its_own(pretrained, recomputation):
            covered.update(pretrained.modules())
    for block in blocks:
        # A single layer keeps only its input anyway.
        if covered.isdisjoint(block.modules()) and next(block.children(), None) is not None:
            recomputation.wrap(block, _recomputed, recomputation)
            covered.update(block.modules())
    for module in model.modules():
        is_chain = isinstance(module, _InSegments) or type(module).forward is nn.Sequential.forward
        if is_chain and covered.isdisjoint(module.modules()) and len(_segments(module)) > 1:
            extend_class(module, _InSegments)
            vars(module)["recomputation"] = recomputation
            covered.update(module.modules())
    if not covered:
        warnings.warn(
            f"{type(model).__name__} has no repeated blocks, so checkpoint_activations recomputes it whole, "
            "which saves little. Put its layers in an nn.ModuleList or nn.Sequential.",
            stacklevel=2,
        )
        recomputation.wrap(model, _recomputed, recomputation)


def _enable_its_own(model: "PreTrainedModel", recomputation: Recomputation) -> bool:
    """Turn on a Transformers model's own checkpointing, where it has one that is not reentrant."""
    version = Version(sys.modules["transformers"].__version__)
    is_recent = version.release >= _TAKES_CHECKPOINT_OPTIONS.release
    if is_recent and model.supports_gradient_checkpointing and recomputation.reruns_hooks:
        renamed = getattr(model, "activation_checkpointing_enable", None)
        (renamed or model.gradient_checkpointing_enable)(dict(recomputation.options))
        return True
    # Our recomputation would add each block's keys to the cache a second time.
    model.config.use_cache = False
    return False


def _running_norms(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if vars(inner).get("track_running_stats")]


@contextmanager
def scratch_statistics(module: nn.Module) -> Iterator[None]:
    """Keep an extra forward pass from counting its batch into running statistics again."""
    real = [(norm, dict(norm.named_buffers(recurse=False))) for norm in _running_norms(module)]
    for norm, buffers in real:
        for name, buffer in buffers.items():
            setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, buffers in real:
            for name, buffer in buffers.items():
                setattr(norm, name, buffer)


def _recomputed(
    module: nn.Module, call: Call, recomputation: Recomputation, /, *args: Any, **kwargs: Any
) -> Any:
    # torch finds the device's generator and autocast state from the one argument that is passed on here.
    if args:
        rest = args[1:]
        return recomputation.run(module, lambda first: call(first, *rest, **kwargs), args[0])
    return recomputation.run(module, lambda named: call(**named), kwargs)


class _InSegments(nn.Module):
    """For a Sequential without repeated blocks."""

    recomputation: Recomputation

    def forward(self, input: Any) -> Any:
        for segment in _segments(self):
            input = self.recomputation.run(self, nn.Sequential(*segment), input)
        return input


def _segments(chain: Any) -> list[list[nn.Module]]:
    """About √n runs of layers. Each starts at one with weights: an activation may overwrite its input."""
    starts = [index for index, layer in enumerate(chain) if has_parameters(layer)]
    starts = starts[:: math.isqrt(len(starts)) or 1]
    layers = list(chain)
    return [
        layers[start:end] for start, end in zip([0, *starts[1:]], [*starts[1:], len(layers)], strict=True)
    ]
