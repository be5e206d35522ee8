"""fsdp for a model whose path depends on its rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.parallel import all_reduce
from accel.parallel.state import ModelState


def parameter_group(unit: Any) -> Any:
    """FSDP's own record of a unit's parameters, for the two things that it has no method for."""
    return unit._get_fsdp_state()._fsdp_param_group


class UnitWeights:
    """While a unit is held, its gradients are taken from FSDP, and reduced after the backward pass."""

    def __init__(self, unit: Any, names: list[str], source: ModelState, all_units: Sequence[Any]) -> None:
        self.names, self._unit, self._source, self._all_units = names, unit, source, all_units
        self._hooks: dict[str, Any] = {}
        self._gradients: dict[str, Tensor] = {}

    def hold(self) -> None:
        # Prefetching follows each rank's own order of calls. A unit that prefetches itself does nothing.
        for unit in self._all_units:
            unit.set_modules_to_backward_prefetch([unit])
        self._unit.unshard()
        self._communicate(False)

    def release(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks, self._gradients = {}, {}
        self._communicate(True)
        self._unit.reshard()

    def divert_gradients(self) -> None:
        for name in self.names:
            if self._source[name].requires_grad:
                take = lambda whole, name=name: self._take(name, whole)  # noqa: E731
                self._hooks[name] = self._source[name].register_post_accumulate_grad_hook(take)

    def reduce_gradients(self, bucket_mb: float) -> dict[str, Tensor]:
        """Each whole gradient, averaged over the ranks."""
        for name in self._hooks.keys() - self._gradients.keys():
            self._gradients[name] = torch.zeros_like(self._source[name], dtype=torch.float32)
        gradients = {name: self._gradients[name] for name in self._hooks}
        all_reduce.average(list(gradients.values()), dist.group.WORLD, bucket_mb)
        return gradients

    def _take(self, name: str, whole: Tensor) -> None:
        assert whole.grad is not None
        gradient, whole.grad = whole.grad.float(), None
        self._gradients[name] = self._gradients[name] + gradient if name in self._gradients else gradient

    def _communicate(self, enabled: bool) -> None:
        unit = self._unit
        unit.set_requires_gradient_sync(enabled, recurse=False)
        unit.set_reshard_after_backward(enabled, recurse=False)
        if unit is self._source.model:
            return  # The outermost unit stays whole after the forward pass in any case.
        if hasattr(unit, "set_reshard_after_forward"):
            unit.set_reshard_after_forward(enabled, recurse=False)
        else:  # Before torch 2.8.
            group = parameter_group(unit)
            group.post_forward_mesh_info = group.mesh_info if enabled else None
