"""Weights, gradients and optimizer state sharded over the ranks by torch's `fully_shard`."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from torch.utils._pytree import tree_any_only, tree_map_only

from accel.engines.base import Engine
from accel.engines.dtensors import local_region, local_tensor
from accel.engines.older_torch import fully_shard
from accel.engines.pieces import Piece
from accel.engines.savers import find_blocks
from accel.engines.scope import cast_norm_inputs
from accel.engines.updater import StepReport
from accel.engines.usage import UsageWatch
from accel.errors import ModelError
from accel.precision import half_dtype


class FsdpEngine(Engine):
    _sharded = _in_step = True

    def _place(self) -> list[Piece]:
        source, settings = self._source, self.plan.settings
        if scalars := [name for name, shape in source.shapes.items() if not shape]:
            raise ModelError(
                f"fsdp cannot shard the scalar {scalars[0]}. Give it shape [1], or use --zero 3."
            )
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, self.hw.device_type)  # type: ignore[arg-type]
        half = half_dtype(settings.precision)
        if half:
            cast_norm_inputs(self.model)
        precision = MixedPrecisionPolicy(
            param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        offload = (
            OffloadPolicy()
            if settings.offload == "none"
            else CPUOffloadPolicy(self.hw.capabilities.pinned_memory)
        )

        source.move_buffers(self.hw.device)
        self._usage = UsageWatch(source, self._may_skip_parameters)
        own_model = source.shape.architecture is not None
        waiting = dict.fromkeys(source.shapes)
        self._units: list[FSDPModule] = []
        for module in [*self._separable_blocks(), self.model]:
            # One unit is whole at a time.
            names = [name for name in source.names_in([module]) if name in waiting]
            source.materialize(names, self.hw.device)
            for name in names:
                del waiting[name]
            if not own_model:
                module.register_forward_hook(_without_views)
            unit = fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
            if self._may_skip_parameters:
                # The whole parameters exist only once a unit has been gathered.
                module.register_forward_pre_hook(lambda *_, names=names: self._usage.watch(names))  # type: ignore[misc]
                if hasattr(unit, "set_reduce_scatter_unused_params"):
                    unit.set_reduce_scatter_unused_params(True, recurse=False)
            self._units.append(unit)

        self._shards = {name: source[name] for name in source.shapes}
        return [
            Piece(
                name, source.shapes[name], local_region(shard), local_tensor(shard), shard.requires_grad, True
            )
            for name, shard in self._shards.items()
        ]

    def _separable_blocks(self) -> list[nn.Module]:
        """The repeated blocks that share no parameter with the rest of the model."""
        uses = Counter(id(parameter) for _, parameter in self.model.named_parameters(remove_duplicate=False))

        def separable(block: nn.Module) -> bool:
            own = Counter(id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False))
            return bool(own) and block is not self.model and all(uses[key] == n for key, n in own.items())

        return [block for block in find_blocks(self.model) if separable(block)]

    def _update(self, divisor: float) -> StepReport:
        unused = self._usage.take_unused()
        for piece in self._updater.pieces:
            shard = self._shards[piece.name]
            piece.master.grad = (
                None if shard.grad is None or piece.name in unused else local_tensor(shard.grad)
            )
            shard.grad = None
        report = self._updater.update(divisor)
        self._publish()
        return report

    def _publish(self) -> None:
        # A forward pass with no backward leaves gathered weights behind, which are now stale.
        for unit in self._units:
            unit.reshard()


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass in a hook on each output, which a view loses if changed in place."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not tree_any_only(Tensor, is_view, output):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
