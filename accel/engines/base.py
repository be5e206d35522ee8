"""The step that all engines share: split, weight, backward, update."""

import logging
import math
import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.kernel_checks import kernels_enabled
from accel.backends.ranks import current_ranks
from accel.checkpoint.region import Region
from accel.data import batches
from accel.data.loader import Context, Loader, current_balance, make_loader
from accel.data.positions import Place, Positions
from accel.engines.optimizers.average import MovingAverage
from accel.engines.optimizers.rates import Schedulers
from accel.engines.optimizers.report import StepReport
from accel.engines.optimizers.updater import Updater
from accel.engines.saving import entries as saving
from accel.engines.saving import weights
from accel.engines.step import metrics, micro_batches, neighbours
from accel.engines.step.buffers import Buffers
from accel.engines.step.edits import GradientEdits, WeightEdits
from accel.engines.step.micro_batches import Count, MicroBatch
from accel.engines.step.scope import ForwardScope
from accel.errors import ModelError, SettingsError
from accel.fusion.placeholders import note_new_weights
from accel.parallel import batch_norm, world
from accel.parallel.dtensors import local_tensor
from accel.parallel.lockstep import Lockstep
from accel.parallel.mesh import holds_parts, mesh_of
from accel.parallel.pieces import Piece
from accel.parallel.placement import Placement
from accel.parallel.precision import Precision
from accel.parallel.state import ModelState
from accel.plan.plan import Plan
from accel.plan.spelling import names_keywords

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Any]]

log = logging.getLogger("accel")


class Engine(ABC):
    """Trains one model under one plan. `accel.prepare` makes it. Every rank calls each method, in one order.

    Attributes:
        model: The model that was prepared, on this rank's device.
        plan: Each choice with its reason, and what `prepare` changed. Print it.
        hw: The accelerator.
        rank: This process's number, from 0.
        world_size: The number of processes.
        steps: The number of steps so far, skipped ones included.
        last_step: The latest step's learning rate, gradient norm and loss scale, and whether it was skipped.

    Example:
        ```python
        engine = accel.prepare(model, optimizer=optimizer)
        for batch in engine.loader(data_loader):
            loss = engine.train_step(batch, loss_fn)
        means, count = engine.eval_step(engine.shard(validation_batch), loss_fn)
        engine.save("checkpoint")
        ```
    """

    # Whether each pass communicates, so that all ranks must run equally many.
    _communicates_in_passes = False
    _has_warned_of_scheduler = False

    def __init__(self, state: ModelState, plan: Plan, hw: Accelerator, scheduler: Schedulers = None) -> None:
        self.plan, self.hw, self.model = plan, hw, state.model
        self.rank, self.world_size = current_ranks().rank, plan.world_size
        self.steps = 0
        self.last_step: StepReport | None = None
        self.timers = {"forward": 0.0, "backward": 0.0, "update": 0.0}
        self._state = state
        mesh = self._mesh = mesh_of(plan.mesh, hw.device_type)
        self._placement, self._precision = Placement(state, mesh), Precision.of(plan)
        self._sharded = holds_parts(plan)
        self._pending_passes, self._pending_items, self._count_unit = 0, 0.0, 1.0
        self._last_items, self._evaluations = 0.0, 0
        self._accumulation = plan.settings.accumulation or 1
        # Whether the script's zero_grad ended the last step, which leaves `step` nothing to do.
        self._was_dropped = False
        self._gradient_edits = GradientEdits()
        self._positions = Positions()
        exchange = partial(metrics.gather_data_ranks, shape=mesh.shape)
        self._place_in_data = Place(plan.data_parallel, mesh.data_rank, exchange)
        self._averages: list[MovingAverage] = []
        self._may_skip_parameters = state.may_skip_parameters(plan.settings)
        # Then a pass may communicate in any engine: in a batch norm, or in another engine's model.
        self._ranks_may_differ = not state.spec.static_graph and plan.data_parallel > 1
        fingerprint = state.fingerprint()
        self._lockstep = Lockstep(
            self._ranks_may_differ and self._may_skip_parameters, fingerprint or 0, mesh.peers
        )
        if plan.data_parallel > 1:
            batch_norm.share_statistics(self.model, mesh, self._lockstep)
        self._precision.adapt_norms(self.model, state.kept_halves)
        self._pieces = self._place()
        self._scope = ForwardScope(self, fingerprint)
        self._note_parameters()
        self._updater = Updater(self._pieces, state, self._sharded, plan, hw, scheduler)
        self._updater.on_zero_grad = weakref.WeakMethod(self._zero_grad)
        self._watch_weights()
        peers = mesh.peers if self._ranks_may_differ else None
        self._buffers = Buffers(state, peers, self._updater.checks_gradients)
        neighbours.register(self)

    @property
    def optimizer(self) -> Any:
        """The optimizer, or a list if there are several. What is written into its groups takes effect."""
        optimizers = self._updater.optimizers
        return optimizers[0] if len(optimizers) == 1 else list(optimizers)

    @property
    def scheduler(self) -> Any:
        """The scheduler, a list if there are several, or None."""
        schedulers = self._updater.rates.schedulers
        return schedulers[0] if len(schedulers) == 1 else list(schedulers) or None

    @abstractmethod
    def _place(self) -> list[Piece]:
        """Put this rank's part of the model on its device."""

    @abstractmethod
    def _update(self, divisor: float) -> StepReport:
        """Hand the averaged gradients to the masters, run the updater, and publish the result."""

    @abstractmethod
    def _publish(self) -> None:
        """Bring the weights that the model computes with in line with the masters."""

    @abstractmethod
    def _make_trainable(self, names: list[str]) -> list[Piece]:
        """Give masters to parameters that were frozen until now. Returns all the pieces."""

    def _before_backward(self, loss: Tensor) -> None:  # noqa: B027
        """Get ready for a backward pass through this model, which may be another engine's."""

    def _after_backward(self) -> None: ...  # noqa: B027

    def _release_weights(self) -> None:  # noqa: B027
        """Free gathered weights, since no backward pass will follow the last forward pass."""

    @abstractmethod
    def _backward(self, loss: Tensor, last: bool) -> None: ...

    @abstractmethod
    def _has_final_gradients(self, last: bool) -> bool:
        """Whether each parameter's `.grad` is the mean over the ranks after this backward pass."""

    @abstractmethod
    def _keeps_masters_apart(self) -> bool:
        """Whether `model.parameters()` are other tensors than the masters."""

    def _gradient_takers(self) -> Iterable[Tensor]:
        return self._parameters.values()

    def _clear_gradients(self) -> None:
        for parameter in self._gradient_takers():
            parameter.grad = None

    @names_keywords()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def shard(self, batch: Any) -> Any:
        """This rank's samples of a global batch. There may be none.

        Args:
            batch: A tensor, or a dict or tuple of them, with the samples along the first dimension.
        """
        rows = batches.count_rows(batch)
        return batches.take_rows(
            batch, *batches.rank_share(rows, self.plan.data_parallel, self._mesh.data_rank)
        )

    @names_keywords()
    def train_step(self, batch: Any, loss_fn: LossFunction, count: Count | None = None) -> Tensor:
        """Make one update from this rank's samples, in as many micro-batches as the plan says.

        Args:
            batch: This rank's samples, from `loader` or `shard`. They are moved to the device.
            loss_fn: `loss_fn(model, micro_batch)` returns the mean loss, or a dict with it under "loss".
            count: `count(micro_batch)` says how many items that mean is over, such as the labelled tokens.
                The default is the number of samples.

        Returns:
            The mean loss over the counted items of all ranks.

        Example:
            ```python
            loss = engine.train_step(batch, loss_fn, count=lambda batch: (batch["labels"] != -100).sum())
            ```
        """
        if self._pending_passes:
            raise SettingsError(
                "train_step was called between backward and its update. Use one or the other."
            )
        if not self.model.training:
            self.model.train()
        parts, _ = self._split(batch, count)
        if not parts:
            self._end_step(self._updater.idle(), "its batch has no counted items")
            return torch.zeros((), device=self.hw.device)
        try:
            self._clear_gradients()
            self._begin_step()
            loss = world.sum_over_ranks(self._train(parts, loss_fn))
        except BaseException:
            self._discard_step()
            raise
        self._step(1.0)
        return loss

    @names_keywords()
    def eval_step(
        self, batch: Any, loss_fn: LossFunction, count: Count | None = None
    ) -> tuple[dict[str, float], float]:
        """Evaluate one batch, in evaluation mode and without gradients.

        Args:
            batch: This rank's samples.
            loss_fn: As for `train_step`. Its dict may hold further means, such as an accuracy.
            count: As for `train_step`.

        Returns:
            The mean over all ranks of each number that `loss_fn` returns, and how many items those are over.
        """
        parts, total = self._split(batch, count)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        self._evaluations += 1
        try:
            with torch.no_grad():
                results = self._evaluate(parts, loss_fn) if parts else []
        finally:
            for module, training in modes:
                module.training = training
        self._release_weights()
        return metrics.weighted_means(results), total

    def backward(self, loss: Tensor, count: float | None = None) -> None:
        """Add one micro-batch's gradients, in place of `loss.backward()`.

        Args:
            loss: The micro-batch's mean loss.
            count: How many items that mean is over. Give it on all ranks or on none. Without it,
                micro-batches weigh the same.

        Example:
            ```python
            engine.backward(F.cross_entropy(model(x), y))
            engine.step()
            ```
        """
        try:
            self._gradient_edits.check()
            if self._pending_passes:
                self._note_frozen(self._updater.frozen)
            else:
                self._begin_step()
                self._count_unit = self._unit_of(count)
            self._pending_passes += 1
            self._pending_items += float(count or 0)
            last = self._pending_passes >= self._accumulation
            if count is None:
                weight = current_balance() / self._accumulation
            else:
                weight = float(count) / self._count_unit
            self._weighted_backward(metrics.loss_of(loss), weight, last)
            if count is not None or self._updater.scaler or not self._has_final_gradients(last):
                self._gradient_edits.watch(self._gradient_takers(), self.plan.settings.zero in (2, 3))
        except BaseException:
            self._discard_step()
            raise

    @names_keywords()
    def step(self) -> None:
        """Update, once `accumulation` backward passes are in. It may be called after each of them."""
        if self._was_dropped:
            self._was_dropped = False
        elif not self._pending_passes:
            raise SettingsError(
                "step has no gradients to use. Call engine.backward(loss), not loss.backward()."
            )
        elif self._pending_passes >= self._accumulation:
            self._end_passes(drop=False)

    def loader(
        self,
        dataset: Any,
        batch: int | None = None,
        shuffle: bool = True,
        *,
        device: torch.device | str | None = None,
        collate_per_rank: bool | None = None,
        **options: Any,
    ) -> Loader:
        """This rank's samples of each global batch. Checkpoints record how far it has read.

        Args:
            dataset: A `DataLoader`, whose `batch_size` is the global batch, a dataset, or a stream.
            batch: The global batch of a dataset or stream. The default is the one given to `prepare`.
            shuffle: Whether a dataset gets a new order in each epoch. A stream keeps its own.
            device: Where to put the batches. `train_step` and `eval_step` move them by themselves.
            collate_per_rank: Whether a rank reads and collates only its own samples. By default it does,
                unless a `DataLoader` has its own `collate_fn`.
            options: `DataLoader`'s keywords, such as `collate_fn` and `num_workers`.
        """
        settings = self.plan.settings
        if not isinstance(dataset, torch.utils.data.DataLoader):
            batch = batch or settings.batch
        target = None if device is None else torch.device(device)
        context = Context(settings.seed, self._place_in_data, self._positions, target)
        return make_loader(dataset, batch, shuffle, collate_per_rank, options, context)

    def ema(self, decay: float = 0.999) -> MovingAverage:
        """Start an exponential moving average of the weights, which follows each update.

        Args:
            decay: The share of the average that each update keeps.
        """
        self._weight_edits.carry_over()
        self._averages.append(MovingAverage(self, decay))
        return self._averages[-1]

    def gather(self, rows: Tensor) -> Tensor:
        """The samples of all data-parallel ranks, in order, on every rank.

        Args:
            rows: This rank's samples, such as its predictions. Their number may differ between ranks.
        """
        return metrics.gather(rows, self._mesh.shape)

    def reduce(self, value: Any, how: str = "sum") -> Any:
        """Combine a value over the data-parallel ranks.

        Args:
            value: A number or a tensor.
            how: "sum", "mean", "max" or "min".
        """
        return metrics.reduce(value, how, self._mesh.shape)

    def state_dict(self) -> dict[str, Any]:
        """Whole weights on the host, under the model's own names, on every rank. Trainable ones are fp32."""
        self._weight_edits.carry_over()
        return weights.whole_weights(self._placement, self._pieces, self._sharded)

    def save(
        self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None, frozen: bool | None = None
    ) -> None:
        """Write a checkpoint that any engine, layout and backend can continue from.

        Args:
            path: The checkpoint's folder. An earlier checkpoint there is replaced.
            extra: JSON values, which `load` returns.
            frozen: Whether to store frozen weights. By default only a peft model's base is left out.
        """
        saving.write_checkpoint(path, {None: saving.EngineEntry(self, frozen)}, extra)
        self._warn_of_unsaved_scheduler()

    def _warn_of_unsaved_scheduler(self) -> None:
        # torch's schedulers leave this key in their optimizer's groups.
        groups = (group for optimizer in self._updater.optimizers for group in optimizer.param_groups)
        has_one = any("initial_lr" in group for group in groups) and not self._updater.rates.schedulers
        if has_one and self.rank == 0 and not self._has_warned_of_scheduler:
            self._has_warned_of_scheduler = True
            log.warning(
                "The optimizer has a scheduler that accel.prepare was not given, so this checkpoint lacks "
                'it. Save both with accel.save(path, {"engine": engine, "scheduler": scheduler}).'
            )

    @names_keywords()
    def load(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Continue from a checkpoint, and return its `extra`. Nothing changes if it is refused.

        Args:
            path: A folder that `save` wrote, under any engine, layout and backend.
        """
        return saving.read_checkpoint(path, {None: saving.EngineEntry(self)})

    def _after_load(self) -> None:
        self._discard_step()
        self._buffers.remember()
        self._set_weights()

    def _set_weights(self) -> None:
        self._publish()
        self._weight_edits.remember()
        if self.plan.settings.fuse:
            note_new_weights()

    def _split(self, batch: Any, count: Count | None) -> tuple[list[MicroBatch], float]:
        equally_many = self._communicates_in_passes or self._ranks_may_differ
        return micro_batches.split(batch, count, self.plan, equally_many)

    def _watch_weights(self) -> None:
        watched = self._keeps_masters_apart() and not self._state.has_builder
        copies = []
        for piece in self._updater.pieces if watched else ():
            parameter = local_tensor(self._parameters[piece.name])
            if self._mesh.shape.tensor > 1:
                piece = replace(piece, region=Region(0, parameter.numel()))
            if parameter is not piece.master:
                copies.append((parameter, piece))
        self._weight_edits = WeightEdits(copies, kept_empty=self.plan.settings.zero == 3)

    def _zero_grad(self) -> None:
        """After a step's last backward pass it drops the step. Accelerate's loops call it after each pass."""
        if self._pending_passes >= self._accumulation:
            self._end_passes(drop=True)
            self._was_dropped = True

    def _end_passes(self, drop: bool) -> None:
        self._gradient_edits.check()
        everyone = world.gather_numbers(self._pending_items, drop)
        items = [everyone[rank][0] for rank in self._mesh.shape.data_leaders]
        drops = [dropped for _, dropped in everyone]
        self._pending_passes, self._pending_items = 0, 0.0
        self._last_items = sum(items) / len(items)
        self._step(self._last_items / self._count_unit or 1.0, any(drops))

    def _note_parameters(self) -> None:
        self._parameters = {name: self._state[name] for name in self._state.held}
        trainable = set(self._state.trainable)
        self._frozen = {name: one for name, one in self._parameters.items() if name not in trainable}

    def _take_up_unfrozen(self, saved: Iterable[str] = ()) -> None:
        """Take up what the script has unfrozen, and whatever a checkpoint has `saved` optimizer state for."""
        names = [name for name, parameter in self._frozen.items() if parameter.requires_grad]
        for name in saved:
            if name in self._frozen and name not in names and self._updater.holds(name):
                names.append(name)
        if not names:
            return
        self._weight_edits.carry_over()
        before = self._state.trainable
        self._state.trainable = [
            name for name in self._parameters if name not in self._frozen or name in names
        ]
        try:
            self._pieces = self._make_trainable(names)
        except ModelError:
            self._state.trainable = before
            raise
        self._note_parameters()
        self._updater.add_trainable(self._pieces, names)
        self._watch_weights()
        for average in self._averages:
            average._start_missing()

    def _before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._take_up_unfrozen()
            self._positions.training_passes += 1
        else:
            self._positions.evaluation_passes += 1

    def _after_forward(self) -> None:
        self._lockstep.end_forward()
        if self._lockstep.enabled and torch.is_grad_enabled():
            neighbours.note_forward(self)

    def _begin_step(self) -> None:
        self._take_up_unfrozen()
        if not self._state.trainable:
            raise ModelError("The model has no parameter with requires_grad, so there is nothing to train.")
        self._updater.check_script()
        self._note_frozen(piece.name for piece in self._updater.pieces)
        self._updater.accumulating, self._was_dropped = True, False

    def _note_frozen(self, among: Iterable[str]) -> None:
        """A parameter sits a step out only if it is frozen in each of its passes."""
        self._updater.frozen = {name for name in among if not self._parameters[name].requires_grad}

    def _unit_of(self, count: float | None) -> float:
        """A power of two near the step's count. Weights relative to it do not overflow fp16."""
        if count is None or not self._updater.scaler:
            return 1.0
        expected = max(self.reduce(float(count), "mean") * self._accumulation, self._last_items)
        return 2.0 ** math.ceil(math.log2(expected)) if expected > 0 else 1.0

    def _discard_step(self) -> None:
        """A script may go on after running out of memory, or a notebook after an interrupt."""
        self._pending_passes, self._pending_items = 0, 0.0
        self._updater.accumulating = False
        self._gradient_edits.check()
        self._lockstep.release()
        self._clear_gradients()

    def _train(self, parts: list[MicroBatch], loss_fn: LossFunction) -> Tensor:
        """Run the forward and backward passes. Returns this rank's term of the global loss."""
        total: Any = None
        for part in parts:
            loss = metrics.loss_of(self._forward(part, loss_fn))
            with batch_norm.counting_samples(part.share > 0):
                self._weighted_backward(loss, part.share * self.plan.data_parallel, last=part is parts[-1])
            term = loss.detach() if part.share == 1 and self.world_size == 1 else loss.detach() * part.share
            total = term if total is None else total + term
        return total

    def _evaluate(self, parts: list[MicroBatch], loss_fn: LossFunction) -> list[metrics.Weighted]:
        return [(part.share, metrics.numbers_of(self._forward(part, loss_fn))) for part in parts]

    def _forward(self, part: MicroBatch, loss_fn: LossFunction) -> Any:
        with self._forward_pass(part):
            return self._run_loss(part, loss_fn)

    @contextmanager
    def _forward_pass(self, part: MicroBatch) -> Iterator[None]:
        training = torch.is_grad_enabled()
        label: object = None
        if self._mesh.shape.is_split:
            # The ranks of a split model must draw alike for a micro-batch, however often each runs it.
            label = part.number if self.model.training else (self._evaluations, part.number)
        start = time.perf_counter()
        with batch_norm.counting_samples(part.share > 0), self._scope.running(training or bool(label), label):
            yield
        if training:
            self.timers["forward"] += time.perf_counter() - start

    def _run_loss(self, part: MicroBatch, loss_fn: LossFunction) -> Any:
        samples = batches.to_device(part.samples, self.hw.device, self.hw.capabilities.pinned_memory)
        return loss_fn(self.model, samples)

    def _scaled(self, loss: Tensor, weight: float) -> Tensor:
        loss = loss if weight == 1 else loss * weight
        return self._updater.scaler.scale_loss(loss) if self._updater.scaler else loss

    def _weighted_backward(self, loss: Tensor, weight: float, last: bool) -> None:
        with self._backward_pass(loss):
            self._backward(self._scaled(loss, weight), last)

    @contextmanager
    def _backward_pass(self, output: Tensor) -> Iterator[None]:
        start = time.perf_counter()
        with neighbours.backward_of(self, output), kernels_enabled(self.plan.settings.kernels):
            yield
        self.timers["backward"] += time.perf_counter() - start

    def _step(self, divisor: float, drop: bool = False) -> None:
        self._updater.accumulating, self._updater.dropping = False, drop
        start = time.perf_counter()
        self._weight_edits.carry_over()
        report = self._update(divisor)
        self._weight_edits.remember()
        for average in () if report.verdict.known else self._averages:
            average._update(report.verdict.flag)
        self.timers["update"] += time.perf_counter() - start
        fault = f"overflowed at loss scale {report.loss_scale:g}" if report.loss_scale else "are not finite"
        self._end_step(report, "the script cleared its gradients" if drop else f"its gradients {fault}")

    def _end_step(self, report: StepReport, why_skipped: str) -> None:
        self.steps += 1
        self.last_step = report
        self._scope.start_step(self.steps)
        self._lockstep.end_step()
        self._buffers.end_step(self.steps, report.verdict)
        if self.rank == 0:
            message = "Step %d is skipped: %s. The schedule waits."
            report.verdict.if_skipped(partial(log.warning, message, self.steps, why_skipped))
        self._updater.end_step(report)
