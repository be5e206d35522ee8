"""Two checks, each made once, that a split model computes what the whole one does.

A wrong split raises no error by itself. A layer that holds queries, keys and values one after another, for
example, still gives each rank a tensor of the right shape.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel.errors import AccelError, ModelError
from accel.parallel import world
from accel.parallel.inferred import is_cache
from accel.parallel.mesh import Mesh
from accel.parallel.state import ModelState
from accel.torch_internals import drop_own_hooks

# The share of a result's norm that rounding may account for.
_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


class BlockCheck:
    """At its first call, a block also runs whole on every rank. Make this before the block is split."""

    def __init__(self, state: ModelState) -> None:
        modules, splits = dict(state.model.named_modules()), state.parts.splits
        holders = [
            path for path in state.parts.blocks if any(f"{one}.".startswith(f"{path}.") for one in splits)
        ]
        self._path = next((path for path in holders if list(modules[path].parameters())), None)
        if self._path is None:
            return
        self._block, self._whole = modules[self._path], copy.deepcopy(modules[self._path]).eval()
        # Its arguments will already have passed through them.
        drop_own_hooks(self._whole)
        self._state = state
        prefix = f"{self._path}."
        # Those layers whose output is whole on every rank.
        self._ends = [
            path.removeprefix(prefix)
            for path, split in splits.items()
            if path.startswith(prefix) and split not in ("columns", "per-head")
        ]

    def arm(self) -> None:
        """Call it last, so that its hook finds the weights that fsdp has gathered."""
        if self._path is not None:
            self._hook = self._block.register_forward_pre_hook(self._compare, with_kwargs=True)

    @torch.compiler.disable
    @torch.no_grad()
    def _compare(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        self._hook.remove()
        args = [None if is_cache(one) else one for one in args]
        kwargs = {name: None if is_cache(one) else one for name, one in kwargs.items()}
        tensors = {**dict(block.named_parameters()), **dict(block.named_buffers())}
        whole = {
            name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in tensors.items()
        }
        with _outputs_of(self._whole, self._ends) as expected:
            torch.func.functional_call(self._whole, whole, _copied(args), kwargs)
        try:
            with _evaluating(block), _outputs_of(block, self._ends) as found:
                block.forward(*_copied(args), **kwargs)
        except (RuntimeError, ValueError, TypeError) as error:
            if isinstance(error, AccelError):
                raise
            raise _wrong_split(
                self._state,
                f"{self._path} runs whole and fails when it is split: {str(error).rstrip('.')}.",
                "A split layer gives each rank fewer heads, so take their number from the tensor, as in "
                "view(batch, length, -1, head_size).",
            ) from error
        for name, right in expected.items():
            tolerance = _FP32_TOLERANCE if right.element_size() >= 4 else _HALF_TOLERANCE
            if (found[name].float() - right.float()).norm() > tolerance * right.float().norm():
                raise _wrong_split(
                    self._state,
                    f"{self._path}.{name} gives another result when it is split.",
                    "Each rank gets a consecutive share of a layer's outputs, so a layer that holds all "
                    'queries, then all keys, needs "columns-gathered", and the next one "rows-scattered".',
                )
        del self._whole


def check_gradients_agree(gradients: Mapping[str, Tensor | None], mesh: Mesh, state: ModelState) -> bool:
    """Refuse parameters that are whole on each tensor rank and yet get different gradients. Collective.

    Returns whether it could tell, which it cannot from gradients that have overflowed.
    """
    norms = {name: float(one.float().norm()) for name, one in gradients.items() if one is not None}
    everyone, size = world.gather_objects(norms), mesh.shape.tensor
    if not all(math.isfinite(norm) for own in everyone for norm in own.values()):
        return False
    for rank, own in enumerate(everyone):
        first = everyone[rank - rank % size]
        floor = 1e-4 * max(first.values(), default=0)
        # From the last one back, since a difference spreads to the layers before it.
        for name in reversed(own):
            if not math.isclose(own[name], first.get(name, 0), rel_tol=1e-2, abs_tol=floor):
                raise _wrong_split(
                    state,
                    f"{name} is whole on each tensor rank, and its gradient differs between them.",
                    'If it is used between a "columns" and a "rows" layer, split its module as "per-head".',
                )
    return True


def _wrong_split(state: ModelState, fault: str, fix: str) -> ModelError:
    if state.spec_is_untried:
        return ModelError(f"{fault} {fix}")
    return ModelError(
        f"{fault} The tensor-parallel plan that the model's class declares does not cover this "
        'configuration. Spread the model with engine="fsdp" alone, or pass spec=accel.ModelSpec(...).'
    )


def _copied(args: Any) -> tuple[Any, ...]:
    """A block may change its input in place."""
    return tuple(one.clone() if isinstance(one, Tensor) else one for one in args)


@contextmanager
def _outputs_of(block: nn.Module, names: list[str]) -> Iterator[dict[str, Tensor]]:
    """All that each layer returns, end to end. A tiled MLP calls its layers once for each tile of tokens."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, layer: nn.Module, args: object, output: Tensor) -> None:
        outputs[name] = torch.cat([outputs.get(name, output.new_empty(0)), output.flatten()])

    hooks = [block.get_submodule(name).register_forward_hook(partial(keep, name)) for name in names]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()


@contextmanager
def _evaluating(block: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in block.modules()}
    block.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
