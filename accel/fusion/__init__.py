"""`fuse=True`: accel's attention, kernels and chunked loss for a Transformers model."""

import sys
from collections.abc import Collection, Iterator

import torch
from torch import nn

from accel.backends.base import Accelerator
from accel.fusion.calls import fused_call
from accel.fusion.layers import replace_layers
from accel.fusion.proofs import Prover
from accel.fusion.twin import Twins, has_hub_kernel
from accel.parallel.calls import wrap_call

_SENTENCES = "_accel_fusion"


def fuse(model: nn.Module, hw: Accelerator, *, kernels: bool = True, pipelined: bool = False) -> list[str]:
    """Make, in place, each replacement that computes the same as the model's own code.

    Call it before any parallelism is applied. The weights are not read, and may be on the meta device.

    Args:
        model: A Transformers or peft model, or a module that holds some.
        hw: The backend whose kernels to use.
        kernels: With False, linear layers, norms, activations and rotary embeddings stay as they are.
        pipelined: Whether the model will be cut into stages.

    Returns:
        Sentences for the plan, on what was replaced, what was not and why.

    Example:
        ```python
        print(*fuse(transformers_model, accel.get_accelerator()), sep="\\n")
        ```
    """
    sentences = []
    for name, part in _transformers_models(model, ""):
        if _SENTENCES not in vars(part):
            with torch.device("cpu"):
                vars(part)[_SENTENCES] = _fuse(
                    part, hw.capabilities.fused_kernels if kernels else (), pipelined
                )
        sentences += [f"In {name}: {one}" if name else one for one in vars(part)[_SENTENCES]]
    return sentences or [
        f"fuse replaced nothing, because {type(model).__name__} is not a Transformers model."
    ]


def _transformers_models(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones. A peft model counts as one, since it calls the inner model's `forward` directly."""
    modelling, peft = sys.modules.get("transformers.modeling_utils"), sys.modules.get("peft")
    if modelling is None:
        return
    inner = module.get_base_model() if peft and isinstance(module, peft.PeftModel) else module
    if isinstance(inner, modelling.PreTrainedModel):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _transformers_models(child, f"{name}.{child_name}".lstrip("."))


def _fuse(model: nn.Module, kernels: Collection[str], pipelined: bool) -> list[str]:
    for name, module in model.named_modules():
        # A twin would run these on the real weights.
        if ("forward" in vars(module) and not has_hub_kernel(module)) or "_accel_wrappers" in vars(module):
            return [
                f"fuse replaced nothing, because other code has replaced the call of {name or 'the model'}."
            ]
    twins = Twins(model)
    prover = Prover(model, twins, pipelined)
    sentences = prover.replace_all(kernels)
    if prover.proven.attention or prover.proven.head:
        wrap_call(model, fused_call, prover.proven)
    return [*sentences, *replace_layers(model, twins, kernels)]
