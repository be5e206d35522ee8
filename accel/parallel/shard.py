"""Weights, gradients and optimizer state sharded by torch's `fully_shard`, in one or several replicas."""

from collections import Counter
from collections.abc import Iterable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    register_fsdp_forward_method,
)

from accel import torch_internals
from accel.backends.base import Accelerator
from accel.checkpoint.region import even_share
from accel.errors import ModelError
from accel.parallel.blocks import find_blocks
from accel.parallel.data_parallel import DataParallel, cannot_unfreeze
from accel.parallel.dtensors import local_tensor
from accel.parallel.holding import UnitWeights
from accel.parallel.inferred import generates_through_peft
from accel.parallel.lockstep import Lockstep
from accel.parallel.pieces import Piece
from accel.parallel.placement import Placement
from accel.parallel.precision import Precision
from accel.parallel.usage import UsageWatch
from accel.torch_internals import tree_any_only, tree_map_only


class Shards(DataParallel):
    """Each block is a unit that is gathered when it is called, and the rest of the model is one more."""

    communicates_in_passes = True

    def __init__(
        self,
        placement: Placement,
        precision: Precision,
        hw: Accelerator,
        lockstep: Lockstep,
        offload: bool,
        may_skip: bool,
    ) -> None:
        """The parameters are on the meta device. `may_skip` says that a pass may leave some unused."""
        self._placement, self._lockstep, self._may_skip = placement, lockstep, may_skip
        state = self._state = placement.state
        self._mesh = placement.mesh
        self._usage = UsageWatch(state, may_skip, self._mesh.peers)
        self._units: list[FSDPModule] = []
        self._unit_weights: list[UnitWeights] = []
        self._held: list[UnitWeights] = []
        # This rank's part of the gradients that were reduced outside FSDP.
        self._reduced_apart: dict[str, Tensor] = {}

        # FSDP takes no scalar, such as CLIP's temperature, so each rank keeps its own copy.
        self._scalars = [name for name in state.held if not state.shapes[name]]
        for name in self._scalars:
            state.load(name, hw.device)
        state.move_buffers(hw.device)
        self._make_units(
            mp_policy=MixedPrecisionPolicy(precision.copies, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(hw.capabilities.pinned_memory) if offload else OffloadPolicy(),
            ignored_params={state[name] for name in self._scalars},
        )
        for name in state.held:
            if name not in self._scalars:
                state.load(name, torch.device("cpu") if offload else hw.device, placement.region(name))
        for unit in self._units:
            torch_internals.adopt_shards(unit)
        self._shards = {name: state[name] for name in state.held}
        self._masters = {name: local_tensor(shard) for name, shard in self._shards.items()}
        self._pieces = placement.pieces(self._masters)

    def _make_units(self, **policies: Any) -> None:
        state, model = self._state, self._state.model
        paths = {module: path for path, module in model.named_modules()}
        taken = set(self._scalars)
        for module in [*_separable(find_blocks(model, state.spec), model), model]:
            names = [name for name in state.names_in([module]) if name not in taken]
            taken.update(names)
            if not state.spec.static_graph or state.spec_is_untried:
                module.register_forward_hook(_without_views)
            unit = torch_internals.fully_shard(module, self._mesh.data, **policies)
            self._units.append(unit)
            if self._may_skip:
                # The whole parameters exist only once a unit has been gathered.
                module.register_forward_pre_hook(partial(self._watch, names))
                if torch_internals.FSDP_REDUCES_UNUSED:
                    unit.set_reduce_scatter_unused_params(True, recurse=False)
            if self._lockstep.enabled:
                self._unit_weights.append(UnitWeights(unit, names, state, self._units))
                arrive = self._lockstep.add(paths[module] or "the model", weights=self._unit_weights[-1])
                if module is not model:
                    module.register_forward_pre_hook(arrive, prepend=True)
        if generates_through_peft(model):
            self._gather_for_generate(model)

    def _gather_for_generate(self, model: Any) -> None:
        """peft's `generate` calls the inner model, so the hooks of the outermost unit would not run."""
        register_fsdp_forward_method(model, "generate")
        gathering = model.generate

        @wraps(gathering)
        def generate(*args: Any, **kwargs: Any) -> Any:
            try:
                return gathering(*args, **kwargs)
            finally:
                self.release_weights()

        model.generate = generate

    @torch.compiler.disable
    def _watch(self, names: list[str], *_: object) -> None:
        self._usage.watch(names)

    @property
    def pieces(self) -> list[Piece]:
        return self._pieces

    def make_trainable(self, names: list[str]) -> None:
        if not self._state.kept_halves.isdisjoint(names):
            raise cannot_unfreeze(names, "fsdp has sharded it in half precision, with no fp32 master")
        for unit in self._units:
            torch_internals.choose_gradient_dtype(unit)
        self._pieces = self._placement.pieces(self._masters)

    def gradient_takers(self) -> Iterable[Tensor]:
        # The shards, and whichever whole parameters stand in for them now.
        return [*self._shards.values(), *self._state.model.parameters()]

    def has_final_gradients(self, last: bool) -> bool:
        return not self._reduced_apart and not self._scalars

    def forget_gradients(self) -> None:
        self._usage.forget()
        self._reduced_apart.clear()
        for unit in self._units if self._mesh.shape.replicas > 1 else ():
            torch_internals.drop_partial_gradients(unit)

    def expect_more_passes(self, more: bool) -> None:
        # Replicas add up once a step, unless the last pass might leave out a unit that an earlier one used.
        if self._mesh.shape.replicas > 1 and not self._may_skip:
            self._units[-1].set_requires_all_reduce(not more)

    def before_backward(self, loss: Tensor) -> None:
        """Hold the units that only some ranks will reach, whose collectives would not pair up."""
        if not self._lockstep.enabled:
            return
        reached, units = self._usage.reached_by(loss), self._unit_weights
        parts = [
            (unit, names)
            for unit in units
            for names in ([unit.names] if torch_internals.FSDP_REDUCES_UNUSED else zip(unit.names))
        ]
        flags = self._usage.on_some_ranks_only([not reached.isdisjoint(names) for _, names in parts])
        uneven = [unit for (unit, _), flag in zip(parts, flags, strict=True) if flag]
        held = self._lockstep.hold_for_backward(uneven.__contains__)
        self._held = [unit for unit in units if unit in held]
        for unit in self._held:
            unit.divert_gradients()

    def backward(self, loss: Tensor, first: bool, last: bool) -> None:
        try:
            loss.backward()
        except RuntimeError as error:
            if "storage of size 0" not in str(error):
                raise
            raise ModelError(
                "The backward pass needs a weight that fsdp has already freed, as happens with a gradient "
                'penalty or any other create_graph=True. Use engine="ddp" or zero=2.'
            ) from error

    def after_backward(self) -> None:
        mesh, held, self._held = self._mesh, self._held, []
        for name, gathered in (pair for unit in held for pair in unit.take_gradients().items()):
            own_rows = slice(*even_share(len(gathered), mesh.shape.shards, mesh.shard))
            part = mesh.peers.mean(gathered)[own_rows].to(self._masters[name].device, copy=True)
            self._reduced_apart[name] = part.add_(self._reduced_apart.get(name, 0))
        self._lockstep.release()

    def take_gradients(self) -> None:
        unused = self._usage.take_unused()
        for piece in self._pieces:
            if not piece.trainable or piece.name in self._scalars:
                continue
            shard = self._shards[piece.name]
            grad = None if shard.grad is None else local_tensor(shard.grad)
            if (apart := self._reduced_apart.pop(piece.name, None)) is not None:
                grad = apart if grad is None else grad.add_(apart)
            piece.master.grad = None if piece.name in unused else grad
            shard.grad = None
        scalars, peers = [self._shards[name] for name in self._scalars], self._mesh.peers
        for scalar, users in zip(
            scalars, peers.count([one.grad is not None for one in scalars]), strict=True
        ):
            if users:
                scalar.grad = peers.mean(torch.zeros_like(scalar) if scalar.grad is None else scalar.grad)

    def publish(self) -> None:
        # A forward pass with no backward leaves gathered weights behind, which are now stale.
        for unit in self._units:
            unit.reshard()

    def release_weights(self) -> None:
        # Otherwise `model.parameters()` would go on giving gathered copies, and freezing those has no effect.
        self._units[-1].reshard()


def _separable(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Those that share no parameter with the rest of the model."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[key] == count for key, count in uses(block).items())]


@torch.compiler.disable
def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass in a hook on each output, which a view loses if changed in place."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and torch_internals.viewed(tensor) is not None

    if not tree_any_only(Tensor, is_view, output):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
