"""fsdp for a model whose path depends on its samples."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from accel import torch_internals
from accel.parallel.dtensors import local_gradient, local_tensor
from accel.parallel.state import ModelState


class UnitWeights:
    """While a unit is held, its gradients are taken from FSDP, and reduced after the backward pass."""

    def __init__(
        self, unit: FSDPModule, names: list[str], state: ModelState, all_units: Sequence[FSDPModule]
    ) -> None:
        self.names, self._unit, self._state, self._all_units = names, unit, state, all_units
        self._hooks: dict[str, RemovableHandle] = {}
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
            if (parameter := self._state[name]).requires_grad:
                self._hooks[name] = parameter.register_post_accumulate_grad_hook(partial(self._take, name))

    def take_gradients(self) -> dict[str, Tensor]:
        """This rank's gradient of each gathered parameter, and zeros for those that it did not use."""
        for name in self._hooks.keys() - self._gradients.keys():
            self._gradients[name] = torch.zeros_like(local_tensor(self._state[name]), dtype=torch.float32)
        return {name: self._gradients[name] for name in self._hooks}

    def _take(self, name: str, gathered: Tensor) -> None:
        gradient, gathered.grad = local_gradient(gathered), None
        assert gradient is not None
        self._gradients[name] = gradient.float() + self._gradients.get(name, 0)

    def _communicate(self, enabled: bool) -> None:
        unit = self._unit
        unit.set_requires_gradient_sync(enabled, recurse=False)
        unit.set_reshard_after_backward(enabled, recurse=False)
        # The outermost unit stays gathered after the forward pass in any case.
        if unit is not self._all_units[-1]:
            torch_internals.set_reshard_after_forward(unit, enabled)
