"""DeepSpeed reduces and partitions the gradients, then calls our update on this rank's pieces."""

import logging
import math
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from accel.backends import deepspeed
from accel.checkpoint.region import Region, even_share
from accel.engines.base import Engine
from accel.engines.deepspeed import internals
from accel.engines.deepspeed.config import engine_config
from accel.engines.deepspeed.holding import keep_in_lockstep
from accel.engines.deepspeed.leaves import gather_blocks_whole
from accel.engines.deepspeed.ordering import GradientGate
from accel.engines.deepspeed.outside import OutsideUse
from accel.engines.deepspeed.partitions import OptimizerPartitions, ParameterPartitions, Partitions
from accel.engines.deepspeed.recompute import InsideHooks
from accel.engines.deepspeed.unfrozen import Unfrozen
from accel.engines.optimizers.report import StepReport
from accel.errors import SettingsError
from accel.parallel.blocks import find_blocks
from accel.parallel.masters import Masters
from accel.parallel.parallelize import wrap_blocks
from accel.parallel.pieces import Piece, flat_part
from accel.parallel.recompute import Recomputation
from accel.parallel.usage import UsageWatch


class _Callback(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees."""

    def __init__(self, parameters: list[nn.Parameter], on_step: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._on_step = on_step

    def step(self, closure: Any = None) -> Any:
        self._on_step()


class DeepSpeedEngine(Engine):
    """At stage 0 the masters are whole, as on one process."""

    _communicates_in_passes = True

    def _place(self) -> list[Piece]:
        state, stage = self._state, self.plan.settings.zero or 0
        self._library = deepspeed.load(self.hw.device_type)
        self._library.utils.logger.setLevel(logging.ERROR)
        deepspeed.use_device(self.hw.device.index)
        self._library.init_distributed(auto_mpi_discovery=False, verbose=False)
        self._config = engine_config(self.plan, state.shape, self.hw.capabilities)
        self._partitions: Partitions | None = None
        self._gate: GradientGate | None = None
        self._outside_use: OutsideUse | None = None
        self._unfrozen = Unfrozen(self.hw.device, self._mesh.peers)
        wrap_blocks(state, self.plan.settings, self.hw, InsideHooks() if stage == 3 else Recomputation())
        if stage == 0:
            self._masters = Masters(self._placement, self._precision, self.hw.device)
            pieces = self._masters.pieces
            # DeepSpeed refuses half weights that it did not cast itself, so the model joins afterwards.
            carrier = nn.ModuleList()
            self._initialize(carrier)
            carrier.append(self.model)
        else:
            pieces = self._partition(stage)
        self._usage = UsageWatch(state, self._may_skip_parameters, self._mesh.peers)
        self._usage.watch(state.trainable)
        return pieces

    def _initialize(self, module: nn.Module) -> None:
        parameters = [self._state[name] for name in self._state.trainable]
        try:
            self._engine = self._library.initialize(
                model=module, optimizer=_Callback(parameters, self._on_step), config=self._config
            )[0]
        except (AssertionError, ValueError) as error:
            raise SettingsError(
                f"DeepSpeed refuses this set-up: {error} Correct the DeepSpeed config."
            ) from error

    def _partition(self, stage: int) -> list[Piece]:
        state, half = self._state, self._precision.half
        exact = self._build_partitioned(half) if stage == 3 else self._build_whole(half)
        settings = self.plan.settings
        # Blocks that may take anything are left to DeepSpeed, unless they are recomputed.
        is_known = state.spec.static_graph and not state.spec_is_untried
        if stage == 3 and (is_known or settings.checkpoint_activations or settings.tile_linear > 1):
            gather_blocks_whole(self._library, find_blocks(self.model, state.spec))
        state.move_buffers(self.hw.device)
        self._initialize(self.model)
        if stage >= 2 and self.world_size > 1:
            trainable = {name: state[name] for name in state.trainable}
            self._gate = GradientGate(self._engine.optimizer, trainable, stage)
        if stage == 3 and not is_known:
            self._outside_use = OutsideUse(state)
        if stage == 3 and self._lockstep.enabled:
            keep_in_lockstep(self._library, self._engine.optimizer, state, self._lockstep)
        zero = self._engine.optimizer
        partitions = self._partitions = (
            ParameterPartitions(zero, self.rank, self.world_size)
            if stage == 3
            else OptimizerPartitions(zero, self.rank)
        )

        self._offsets: dict[str, int] = {}
        pieces = []
        for name, shape in state.shapes.items():
            if not state[name].requires_grad:
                region, values, primary = partitions.frozen(state[name])
                pieces.append(Piece(name, shape, region, values, False, primary))
                continue
            region, self._offsets[name] = partitions.locate(state[name])
            master = partitions.flat.detach().narrow(0, self._offsets[name], region.stop - region.start)
            if name in exact:
                # DeepSpeed made its masters from the rounded weights.
                master.copy_(exact.pop(name) if stage == 3 else region.cut(exact.pop(name)))
            pieces.append(Piece(name, shape, region, flat_part(master, len(shape)), True, True))
        return pieces

    def _build_whole(self, half: torch.dtype | None) -> dict[str, Tensor]:
        """Returns the fp32 weights, where the model will have half ones."""
        state, exact = self._state, {}
        for name in state.shapes:
            state.load(name, torch.device("cpu") if half else self.hw.device)
            if half and state[name].is_floating_point():
                exact[name] = state[name].detach()
                state.assign(name, exact[name].to(self.hw.device, half))
        return exact

    def _build_partitioned(self, half: torch.dtype | None) -> dict[str, Tensor]:
        """Pass the parameters through `zero.Init` one by one. Returns this rank's fp32 share of half ones."""
        state, exact = self._state, {}
        for name, shape in state.shapes.items():
            if deepspeed.whole_shape(state[name]) is not None:
                continue
            state.load(name, self.hw.device)
            if half and state[name].is_floating_point():
                share = Region(*even_share(math.prod(shape), self.world_size, self.rank))
                exact[name] = share.cut(state[name].detach()).to("cpu", copy=True)
                state.assign(name, state[name].detach().to(half))
            # Not as a context, which would change the dtype and device of whatever the builder makes.
            # The config names the remote device.
            self._library.zero.Init(nn.ParameterList([state[name]]), config_dict_or_path=self._config)
        return exact

    def _make_trainable(self, names: list[str]) -> list[Piece]:
        # A checkpoint may unfreeze them before the script does.
        self._usage.watch(names, even_frozen=True)
        if not self._partitions:
            self._masters.make_trainable(names)
            return self._masters.pieces
        self._state.kept_halves.difference_update(names)
        device = self._partitions.flat.device
        return [
            self._unfrozen.add(self._state[piece.name], piece, device) if piece.name in names else piece
            for piece in self._pieces
        ]

    def _has_final_gradients(self, last: bool) -> bool:
        return self.world_size == 1 and not self._partitions

    def _keeps_masters_apart(self) -> bool:
        return bool(self._partitions) or self._precision.copies is not None

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._usage.forget()

    def _before_backward(self, loss: Tensor) -> None:
        if not self._gate:
            return
        late = set(self._updater.frozen)
        if self._lockstep.enabled:
            reached, names = self._usage.reached_by(loss), self._state.trainable
            uneven = set(compress(names, self._usage.on_some_ranks_only([name in reached for name in names])))
            held = self._lockstep.hold_for_backward(lambda weights: not uneven.isdisjoint(weights.names))
            late = late.union(uneven, *(weights.names for weights in held))
        self._gate.put_last(late)

    def _after_backward(self) -> None:
        self._lockstep.release()

    def _backward(self, loss: Tensor, last: bool) -> None:
        if self._outside_use:
            self._outside_use.check(loss)
        loss = internals.start_backward(self._engine, loss, is_partitioned=bool(self._partitions))
        self._engine.backward(loss, scale_wrt_gas=False)

    def _update(self, divisor: float) -> StepReport:
        if self._outside_use:
            self._outside_use.forget()
        self._divisor = divisor
        self._report: StepReport | None = None
        self._unfrozen.reduce_gradients()
        if self.plan.settings.zero == 1 and self._may_skip_parameters:
            # Stage 1 reduces the gradients that are there, which must be the same ones on every rank.
            for parameter in (self._parameters[name] for name in self._offsets):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        self._engine.step()
        # On an overflow DeepSpeed does not call the optimizer.
        if self._report is None:
            self._usage.take_unused()
        return self._report or self._updater.skip()

    def _on_step(self) -> None:
        unused = self._usage.take_unused()
        if self._partitions is None:
            for name in unused:
                self._state[name].grad = None
            self._masters.take_gradients()
            self._report = self._updater.update(self._divisor)
            self._masters.publish()
            return
        grads = self._partitions.flat.grad
        assert grads is not None
        for piece in self._updater.pieces:
            if piece.name in unused:
                piece.master.grad = None
            elif piece.name not in self._unfrozen:
                grad = grads.narrow(0, self._offsets[piece.name], piece.master.numel())
                piece.master.grad = grad.view(piece.master.shape)
        self._report = self._updater.update(self._divisor)
        self._unfrozen.publish()

    def _publish(self) -> None:
        if self._partitions is None:
            self._masters.publish()
        else:
            self._unfrozen.publish()
            self._partitions.publish()
