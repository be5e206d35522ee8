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
from accel.engines.deepspeed.config import engine_config
from accel.engines.deepspeed.holding import keep_in_lockstep
from accel.engines.deepspeed.leaves import gather_blocks_whole
from accel.engines.deepspeed.ordering import GradientGate
from accel.engines.deepspeed.outside import OutsideUse
from accel.engines.deepspeed.partitions import OptimizerPartitions, ParameterPartitions, Partitions
from accel.engines.deepspeed.unfrozen import Unfrozen
from accel.engines.optimizers.updater import StepReport
from accel.engines.single import SingleEngine
from accel.errors import SettingsError
from accel.parallel.pieces import Piece, flat_part
from accel.parallel.usage import UsageWatch, on_some_ranks_only
from accel.precision import half_dtype


class _Callback(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees."""

    def __init__(self, parameters: list[nn.Parameter], on_step: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._on_step = on_step

    def step(self, closure: Any = None) -> Any:
        self._on_step()


class DeepSpeedEngine(SingleEngine):
    """At stage 0 the masters are whole, as on one process."""

    _in_step = True

    def _place(self) -> list[Piece]:
        source, stage = self._source, self.plan.settings.zero or 0
        self._library = deepspeed.load(self.hw.device_type)
        self._library.utils.logger.setLevel(logging.ERROR)
        deepspeed.use_device(self.hw.device.index)
        self._library.init_distributed(auto_mpi_discovery=False, verbose=False)
        self._config = engine_config(self.plan, source.shape, self.hw.capabilities)
        self._sharded = stage > 0
        self._partitions: Partitions | None = None
        self._gate: GradientGate | None = None
        self._outside_use: OutsideUse | None = None
        self._unfrozen = Unfrozen(self.hw.device)
        if stage == 0:
            pieces = super()._place()
            # DeepSpeed refuses half weights that it did not cast itself, so the model joins afterwards.
            carrier = nn.ModuleList()
            self._initialize(carrier)
            carrier.append(self.model)
        else:
            pieces = self._partition(stage)
        self._usage = UsageWatch(source, self._may_skip_parameters)
        self._usage.watch(source.trainable)
        return pieces

    def _initialize(self, module: nn.Module) -> None:
        parameters = [self._source[name] for name in self._source.trainable]
        try:
            self._engine = self._library.initialize(
                model=module, optimizer=_Callback(parameters, self._on_step), config=self._config
            )[0]
        except (AssertionError, ValueError) as error:
            raise SettingsError(
                f"DeepSpeed refuses this set-up: {error} Correct the DeepSpeed config."
            ) from error

    def _partition(self, stage: int) -> list[Piece]:
        source, half = self._source, half_dtype(self.plan.settings.precision)
        exact = self._build_partitioned(half) if stage == 3 else self._build_whole(half)
        settings = self.plan.settings
        # A user's blocks may take anything, so they are left to DeepSpeed unless they are recomputed.
        if stage == 3 and (
            not source.is_users or settings.checkpoint_activations or settings.tile_linear > 1
        ):
            gather_blocks_whole(self._library, self.model)
        source.move_buffers(self.hw.device)
        self._initialize(self.model)
        if stage >= 2 and self.world_size > 1:
            trainable = {name: source[name] for name in source.trainable}
            self._gate = GradientGate(self._engine.optimizer, trainable, stage)
        if stage == 3 and source.is_users:
            self._outside_use = OutsideUse(source)
        if stage == 3 and self._lockstep.enabled:
            keep_in_lockstep(self._library, self._engine.optimizer, source, self._lockstep)
        kind = ParameterPartitions if stage == 3 else OptimizerPartitions
        partitions = self._partitions = kind(self._engine.optimizer, self.rank, self.world_size)

        self._offsets: dict[str, int] = {}
        pieces = []
        for name, shape in source.shapes.items():
            if not source[name].requires_grad:
                region, values, primary = partitions.frozen(source[name])
                pieces.append(Piece(name, shape, region, values, False, primary))
                continue
            region, self._offsets[name] = partitions.locate(source[name])
            master = partitions.flat.detach().narrow(0, self._offsets[name], region.stop - region.start)
            if name in exact:
                # DeepSpeed made its masters from the rounded weights.
                master.copy_(exact.pop(name) if stage == 3 else region.cut(exact.pop(name)))
            pieces.append(Piece(name, shape, region, flat_part(master, len(shape)), True, True))
        return pieces

    def _build_whole(self, half: torch.dtype | None) -> dict[str, Tensor]:
        """Returns the fp32 weights, where the model will have half ones."""
        source, exact = self._source, {}
        for name in source.shapes:
            source.materialize([name], torch.device("cpu") if half else self.hw.device)
            if half and source[name].is_floating_point():
                exact[name] = source[name].detach()
                source.assign(name, exact[name].to(self.hw.device, half))
        return exact

    def _build_partitioned(self, half: torch.dtype | None) -> dict[str, Tensor]:
        """Pass the parameters through `zero.Init` one by one. Returns this rank's fp32 share of half ones."""
        source, exact = self._source, {}
        for name, shape in source.shapes.items():
            if deepspeed.whole_shape(source[name]) is not None:
                continue
            source.materialize([name], self.hw.device)
            if half and source[name].is_floating_point():
                share = Region(*even_share(math.prod(shape), self.world_size, self.rank))
                exact[name] = share.cut(source[name].detach()).to("cpu", copy=True)
                source.assign(name, source[name].detach().to(half))
            # Not as a context, which would change the dtype and device of whatever the builder makes.
            # The config names the remote device.
            self._library.zero.Init(nn.ParameterList([source[name]]), config_dict_or_path=self._config)
        return exact

    def _make_trainable(self, names: list[str]) -> list[Piece]:
        # A checkpoint may unfreeze them before the script does.
        self._usage.watch(names, even_frozen=True)
        if not self._partitions:
            return super()._make_trainable(names)
        self._source.kept_halves.difference_update(names)
        device = self._partitions.flat.device
        return [
            self._unfrozen.add(self._source[piece.name], piece, device) if piece.name in names else piece
            for piece in self._pieces
        ]

    def _has_final_gradients(self, last: bool) -> bool:
        return self.world_size == 1 and not self._partitions

    def _keeps_masters_apart(self) -> bool:
        return bool(self._partitions) or super()._keeps_masters_apart()

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._usage.forget()

    def _before_backward(self, loss: Tensor) -> None:
        if not self._gate:
            return
        late = set(self._updater.frozen)
        if self._lockstep.enabled:
            reached, names = self._usage.reached_by(loss), self._source.trainable
            uneven = set(compress(names, on_some_ranks_only([name in reached for name in names])))
            held = self._lockstep.hold_for_backward(lambda weights: not uneven.isdisjoint(weights.names))
            late = late.union(uneven, *(weights.names for weights in held))
        self._gate.put_last(late)

    def _after_backward(self) -> None:
        self._lockstep.release()

    def _backward(self, loss: Tensor, last: bool) -> None:
        if self._outside_use:
            self._outside_use.check(loss)
        # What DeepSpeed's forward would have arranged, had the user called that and not their own module.
        if self._partitions:
            self._engine.optimizer.clear_backward_seen_flag()
        loss = loss.clone()
        loss.register_hook(lambda _: self._engine._backward_prologue())
        self._engine.backward(loss, scale_wrt_gas=False)

    def _update(self, divisor: float) -> StepReport:
        if self._outside_use:
            self._outside_use.forget()
        self._divisor = divisor
        self._report: StepReport | None = None
        self._unfrozen.reduce_gradients(self.plan.settings.bucket_mb)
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
                self._source[name].grad = None
            self._report = super()._update(self._divisor)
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
            super()._publish()
        else:
            self._unfrozen.publish()
            self._partitions.publish()
