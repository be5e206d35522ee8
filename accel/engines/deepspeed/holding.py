"""ZeRO 3 for a model whose path depends on its samples."""

from typing import Any

from torch import nn

from accel.engines.deepspeed.internals import Coordinator
from accel.parallel.lockstep import Lockstep
from accel.parallel.state import ModelState


class Prefetching:
    """DeepSpeed prefetches along the path of an earlier pass, until ranks have once gone different ways."""

    def __init__(self, zero: Any, model: nn.Module) -> None:
        self.coordinator = Coordinator(zero)
        self._stopped = False
        # This runs after DeepSpeed's own hook, which starts to record a path again.
        model.register_forward_pre_hook(lambda *_: self.stop() if self._stopped else None)

    def stop(self) -> None:
        self._stopped = True
        self.coordinator.forget_path()


class ModuleWeights:
    def __init__(self, module: nn.Module, parameters: dict[str, Any], prefetching: Prefetching) -> None:
        self.names = list(parameters)
        self._module, self._parameters, self._prefetching = module, list(parameters.values()), prefetching

    def hold(self) -> None:
        self._prefetching.stop()
        self._prefetching.coordinator.hold(self._module, self._parameters)

    def release(self) -> None:
        self._prefetching.coordinator.release(self._module, self._parameters)


def keep_in_lockstep(library: Any, zero: Any, state: ModelState, lockstep: Lockstep) -> None:
    """Every module is a point, because one without weights also sets off prefetching."""
    prefetching = Prefetching(zero, state.model)
    names = {id(state[name]): name for name in state.shapes}
    for path, module in state.model.named_modules():
        if not prefetching.coordinator.manages(module):
            continue  # It lies inside a block that is gathered whole.
        own = {names[id(p)]: p for p in module.parameters(recurse=library.utils.z3_leaf_module(module))}
        # DeepSpeed's bookkeeping at the start of a pass is collective, so the model itself cannot be held.
        weights = ModuleWeights(module, own, prefetching) if path else None
        module.register_forward_pre_hook(lockstep.add(path or "the model", weights=weights), prepend=True)
