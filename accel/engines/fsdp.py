"""Weights, gradients and optimizer state sharded over the ranks by torch's `fully_shard`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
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
from accel.engines.optimizers.updater import StepReport
from accel.errors import ModelError
from accel.parallel import all_reduce
from accel.parallel.dtensors import local_region, local_tensor
from accel.parallel.holding import UnitWeights, parameter_group
from accel.parallel.pieces import Piece
from accel.parallel.recompute import find_blocks
from accel.parallel.torch_internals import fully_shard
from accel.parallel.usage import UsageWatch, on_some_ranks_only
from accel.precision import half_dtype


class FsdpEngine(Engine):
    _sharded = _in_step = True

    def _place(self) -> list[Piece]:
        source, settings = self._source, self.plan.settings
        # FSDP takes no scalar, such as CLIP's temperature, so each rank keeps its own copy.
        scalars = [name for name, shape in source.shapes.items() if not shape]
        if scalars and settings.offload != "none" and not self.hw.capabilities.host_memory:
            raise ModelError(
                f"fsdp cannot offload the scalar {scalars[0]}. Give it shape [1], or use --zero 3."
            )
        source.materialize(scalars, self.hw.device)
        self._scalars = {name: source[name] for name in scalars}
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, self.hw.device_type)  # type: ignore[arg-type]
        half = half_dtype(settings.precision)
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
        waiting = {name: None for name in source.shapes if name not in self._scalars}
        self._units: list[FSDPModule] = []
        self._unit_weights: list[UnitWeights] = []
        # This rank's part of the gradients that were reduced outside FSDP.
        self._reduced_apart: dict[str, Tensor] = {}
        paths = {module: path for path, module in self.model.named_modules()}
        for module in [*self._separable_blocks(), self.model]:
            # One unit is whole at a time.
            names = [name for name in source.names_in([module]) if name in waiting]
            source.materialize(names, self.hw.device, in_place=False)
            for name in names:
                del waiting[name]
            if source.is_users:
                module.register_forward_hook(_without_views)
            unit = fully_shard(
                module,
                mesh=mesh,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=set(self._scalars.values()),
            )
            if self._may_skip_parameters:
                # The whole parameters exist only once a unit has been gathered.
                module.register_forward_pre_hook(lambda *_, names=names: self._usage.watch(names))  # type: ignore[misc]
                if hasattr(unit, "set_reduce_scatter_unused_params"):
                    unit.set_reduce_scatter_unused_params(True, recurse=False)
            self._units.append(unit)
            if self._lockstep.enabled:
                self._unit_weights.append(UnitWeights(unit, names, source, self._units))
                arrive = self._lockstep.add(paths[module] or "the model", weights=self._unit_weights[-1])
                if module is not self.model:
                    module.register_forward_pre_hook(arrive, prepend=True)
        self.model.register_forward_hook(_reshard_unless_needed)

        self._shards = {name: source[name] for name in source.shapes}
        return [
            Piece(
                name,
                source.shapes[name],
                local_region(shard),
                local_tensor(shard),
                shard.requires_grad,
                name not in self._scalars or self.rank == 0,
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

    def _make_trainable(self, names: list[str]) -> list[Piece]:
        if not self._source.kept_halves.isdisjoint(names):
            raise self._cannot_unfreeze(names, "fsdp has sharded it in half precision, with no fp32 master")
        for unit in self._units:
            # A unit that had nothing to train has not chosen a dtype for its gradients.
            if group := parameter_group(unit):
                group._init_mp_dtypes()
        return [replace(piece, trainable=True) if piece.name in names else piece for piece in self._pieces]

    def _gradient_takers(self) -> Iterable[Tensor]:
        # The shards, and whichever whole parameters stand in for them now.
        return [*self._shards.values(), *self.model.parameters()]

    def _has_final_gradients(self, last: bool) -> bool:
        return not self._reduced_apart and not self._scalars

    def _keeps_masters_apart(self) -> bool:
        return False

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._usage.forget()
        self._reduced_apart.clear()

    def _before_backward(self, loss: Tensor) -> None:
        if not self._lockstep.enabled:
            return
        reached, units = self._usage.reached_by(loss), self._unit_weights
        # From torch 2.13, FSDP copes with unused parameters in a unit that all ranks use.
        whole_units = hasattr(self.model, "set_reduce_scatter_unused_params")
        parts = [
            (unit, names) for unit in units for names in ([unit.names] if whole_units else zip(unit.names))
        ]
        flags = on_some_ranks_only([not reached.isdisjoint(names) for _, names in parts])
        uneven = [unit for (unit, _), flag in zip(parts, flags, strict=True) if flag]
        held = self._lockstep.hold_for_backward(uneven.__contains__)
        self._held = [unit for unit in units if unit in held]
        for unit in self._held:
            unit.divert_gradients()

    def _backward(self, loss: Tensor, last: bool) -> None:
        try:
            loss.backward()
        except RuntimeError as error:
            if "storage of size 0" not in str(error):
                raise
            raise ModelError(
                "The backward pass needs a weight that fsdp has already freed, as happens with a gradient "
                'penalty or any other create_graph=True. Use engine="ddp" or zero=2.'
            ) from error

    def _after_backward(self) -> None:
        for unit in self._held if self._lockstep.enabled else ():
            for name, whole in unit.reduce_gradients(self.plan.settings.bucket_mb).items():
                shard = local_tensor(self._shards[name])
                part = (
                    local_region(self._shards[name]).cut(whole).view(shard.shape).to(shard.device, copy=True)
                )
                self._reduced_apart[name] = part.add_(self._reduced_apart.get(name, 0))
        self._lockstep.release()

    def _after_evaluation(self) -> None:
        self._publish()

    def _update(self, divisor: float) -> StepReport:
        unused = self._usage.take_unused()
        if self._scalars:
            all_reduce.average_used(list(self._scalars.values()), self.plan.settings.bucket_mb)
        for piece in self._updater.pieces:
            if piece.name in self._scalars:
                continue
            shard = self._shards[piece.name]
            grad = None if shard.grad is None else local_tensor(shard.grad)
            if (apart := self._reduced_apart.pop(piece.name, None)) is not None:
                grad = apart if grad is None else grad.add_(apart)
            piece.master.grad = None if piece.name in unused else grad
            shard.grad = None
        report = self._updater.update(divisor)
        self._publish()
        return report

    def _publish(self) -> None:
        # A forward pass with no backward leaves gathered weights behind, which are now stale.
        for unit in self._units:
            unit.reshard()


def _reshard_unless_needed(model: Any, args: Any, output: Any) -> None:
    """Otherwise `model.parameters()` would go on giving gathered copies, and freezing those has no effect."""
    if not torch.is_grad_enabled() and not model._accel_scope.is_open:
        model.reshard()


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass in a hook on each output, which a view loses if changed in place."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not tree_any_only(Tensor, is_view, output):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
