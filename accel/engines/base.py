"""The step that all engines share: split, weight, backward, update."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.ranks import current_ranks
from accel.data import batches
from accel.data.loader import Context, Loader, make_loader
from accel.data.positions import Place, Positions
from accel.engines import metrics, micro_batches, neighbours, norms, saving, weights, world
from accel.engines.average import MovingAverage
from accel.engines.buffers import Buffers
from accel.engines.lockstep import Lockstep
from accel.engines.micro_batches import Count, MicroBatch
from accel.engines.pieces import Piece
from accel.engines.scope import ForwardScope
from accel.engines.source import Source
from accel.engines.updater import StepReport, Updater
from accel.errors import ModelError, SettingsError
from accel.plan.plan import Plan

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Any]]

log = logging.getLogger("accel")


class Engine(ABC):
    """Trains one model under one plan. `accel.prepare` makes it. Every rank calls each method, in one order.

    A subclass places the model, and has each backward pass average gradients over the data-parallel ranks.
    """

    # Whether no rank holds all the masters.
    _sharded = False
    # Whether each pass communicates, so that all ranks must run equally many.
    _in_step = False

    def __init__(self, source: Source, plan: Plan, hw: Accelerator, scheduler: Any = None) -> None:
        self.plan, self.hw, self.model = plan, hw, source.model
        self.rank, self.world_size = current_ranks().rank, plan.world_size
        self.steps = 0
        self.last_step: StepReport | None = None
        self.timers = {"forward": 0.0, "backward": 0.0, "update": 0.0}
        self._source = source
        self._model_ranks = plan.world_size // plan.data_parallel
        self._data_rank = self.rank // self._model_ranks
        self._pending_passes, self._pending_items, self._count_unit = 0, 0.0, 1.0
        self._last_items, self._evaluations = 0.0, 0
        self._positions = Positions()
        exchange = partial(metrics.gather_replicas, model_ranks=self._model_ranks)
        self._place_in_data = Place(plan.data_parallel, self._data_rank, exchange)
        self._averages: list[MovingAverage] = []
        # accel's own models have no batch norm and no branches, and every parameter is in every graph.
        is_users = not source.shape.architecture
        replicated = is_users and plan.world_size > 1
        self._may_skip_parameters = is_users and plan.settings.find_unused_parameters
        # A user's loss function may call batch norm, or another engine's model.
        self._in_step = self._in_step or replicated
        fingerprint = source.fingerprint()
        self._lockstep = Lockstep(replicated and self._may_skip_parameters, fingerprint or 0)
        if replicated:
            norms.synchronise(self.model, self._lockstep)
        self._scope = ForwardScope(self, plan.settings, fingerprint)
        self._pieces = self._place()
        self._note_parameters()
        self._updater = Updater(self._pieces, source, self._sharded, plan, hw, scheduler)
        self._buffers = Buffers(source, replicated, self._updater.checks_gradients)
        neighbours.register(self)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The script's own, or the one that accel built. What is written into its groups takes effect."""
        return self._updater.optimizer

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

    def _after_evaluation(self) -> None: ...  # noqa: B027

    def _gradient_takers(self) -> Iterable[Tensor]:
        return self._parameters.values()

    def _clear_gradients(self) -> None:
        for parameter in self._gradient_takers():
            parameter.grad = None

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def shard(self, batch: Any) -> Any:
        """This rank's rows of a global batch. There may be none."""
        rows = batches.count_rows(batch)
        return batches.take_rows(batch, *batches.rank_share(rows, self.plan.data_parallel, self._data_rank))

    def train_step(self, batch: Any, loss_fn: LossFunction, count: Count | None = None) -> Tensor:
        """One update from this rank's rows. Returns the mean loss over the counted items of all ranks."""
        if self._pending_passes:
            raise SettingsError(
                "train_step was called between backward and its update. Use one or the other."
            )
        if not self.model.training:
            self.model.train()
        parts, _ = micro_batches.split(batch, count, self.plan, self._in_step)
        if not parts:
            self._end_step(self._updater.idle(), "its batch has no counted items")
            return torch.zeros((), device=self.hw.device)
        with self._discarding_on_error():
            self._clear_gradients()
            self._begin_step()
            loss = world.sum_over_ranks(self._train(parts, loss_fn))
        self._step(1.0)
        return loss

    def eval_step(
        self, batch: Any, loss_fn: LossFunction, count: Count | None = None
    ) -> tuple[dict[str, float], float]:
        """The global mean of each number that `loss_fn` returns, and how many items the means are over."""
        parts, total = micro_batches.split(batch, count, self.plan, self._in_step)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        self._evaluations += 1
        try:
            with torch.no_grad():
                results = self._evaluate(parts, loss_fn) if parts else []
        finally:
            for module, training in modes:
                module.training = training
        self._after_evaluation()
        return metrics.weighted_means(results), total

    def backward(self, loss: Tensor, count: float | None = None) -> None:
        """Add one micro-batch's gradients. With `count`, given on all ranks, its items are its weight."""
        accumulation = self.plan.settings.accumulation or 1
        with self._discarding_on_error():
            if not self._pending_passes:
                self._begin_step()
                self._count_unit = self._unit_of(count, accumulation)
            self._note_unfrozen()
            self._pending_passes += 1
            self._pending_items += float(count or 0)
            weight = (
                self._positions.balance / accumulation if count is None else float(count) / self._count_unit
            )
            self._timed_backward(metrics.loss_of(loss), weight, last=self._pending_passes >= accumulation)

    def step(self) -> None:
        """Update, once `accumulation` backward passes are in. It may be called after each of them."""
        if not self._pending_passes:
            raise SettingsError(
                "step has no gradients to use. Call engine.backward(loss), not loss.backward()."
            )
        if self._pending_passes >= (self.plan.settings.accumulation or 1):
            items = self.reduce(self._pending_items, "mean")
            self._pending_passes, self._pending_items = 0, 0.0
            self._last_items = items
            self._step(items / self._count_unit or 1.0)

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
        """This rank's rows of each global batch. Checkpoints record how far it has read.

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
        """Start an exponential moving average of the weights, which follows each update."""
        self._averages.append(MovingAverage(self, decay))
        return self._averages[-1]

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all data-parallel ranks, in order. Their numbers may differ."""
        return metrics.gather(rows, self._model_ranks)

    def reduce(self, value: Any, how: str = "sum") -> Any:
        """The sum, mean, max or min of a number or tensor over the data-parallel ranks."""
        return metrics.reduce(value, how, self._model_ranks)

    def state_dict(self) -> dict[str, Any]:
        """Whole weights on the host, under the model's own names, on every rank. Trainable ones are fp32."""
        return weights.whole_weights(self._source, self._pieces, self._sharded)

    def save(
        self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None, frozen: bool | None = None
    ) -> None:
        """Write a checkpoint for any engine. `extra` is JSON.

        `frozen` says whether to store frozen weights. By default only a peft model's base is left out.
        """
        saving.write_checkpoint(path, {None: saving.EngineEntry(self, frozen)}, extra)

    def load(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Continue from a checkpoint, and return its `extra`. Nothing changes if it is refused."""
        return saving.read_checkpoint(path, {None: saving.EngineEntry(self)})

    def _after_load(self) -> None:
        self._discard_step()
        self._buffers.remember()
        self._publish()

    def _note_parameters(self) -> None:
        self._parameters = {name: self._source[name] for name in self._source.shapes}
        trainable = set(self._source.trainable)
        self._frozen = {name: one for name, one in self._parameters.items() if name not in trainable}

    def _thaw_for(self, saved: Iterable[str] = ()) -> None:
        """Take up what the script has unfrozen, and whatever a checkpoint has `saved` optimizer state for."""
        names = [name for name, parameter in self._frozen.items() if parameter.requires_grad]
        for name in saved:
            if name in self._frozen and name not in names and self._updater.holds(name):
                names.append(name)
        if not names:
            return
        before = self._source.trainable
        self._source.trainable = [
            name for name in self._parameters if name not in self._frozen or name in names
        ]
        try:
            self._pieces = self._make_trainable(names)
        except ModelError:
            self._source.trainable = before
            raise
        self._note_parameters()
        self._updater.add_trainable(self._pieces, names)
        for average in self._averages:
            average._start_missing()

    def _cannot_unfreeze(self, names: list[str], why: str) -> ModelError:
        return ModelError(
            f"{names[0]} was frozen at accel.prepare and cannot be unfrozen here: {why}. Leave it trainable "
            'for accel.prepare and freeze it right afterwards, or use engine="ddp".'
        )

    def _before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._thaw_for()
            self._positions.training_passes += 1
        else:
            self._positions.evaluation_passes += 1

    def _after_forward(self) -> None:
        self._lockstep.end_forward()
        if self._lockstep.enabled and torch.is_grad_enabled():
            neighbours.note_forward(self)

    def _begin_step(self) -> None:
        self._thaw_for()
        if not self._source.trainable:
            raise ModelError("The model has no parameter with requires_grad, so there is nothing to train.")
        self._updater.check_script()
        self._updater.frozen = self._source.trainable
        self._note_unfrozen()
        self._updater.accumulating = True

    def _note_unfrozen(self) -> None:
        self._updater.frozen = {
            name for name in self._updater.frozen if not self._parameters[name].requires_grad
        }

    def _unit_of(self, count: float | None, accumulation: int) -> float:
        """A power of two near the step's count. Weights relative to it do not overflow fp16."""
        if count is None or not self._updater.scaler:
            return 1.0
        expected = max(self.reduce(float(count), "mean") * accumulation, self._last_items)
        return 2.0 ** math.ceil(math.log2(expected)) if expected > 0 else 1.0

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        """A script may go on after running out of memory, or a notebook after an interrupt."""
        try:
            yield
        except BaseException:
            self._discard_step()
            raise

    def _discard_step(self) -> None:
        self._pending_passes, self._pending_items = 0, 0.0
        self._updater.accumulating = False
        self._lockstep.release()
        self._clear_gradients()

    def _train(self, parts: list[MicroBatch], loss_fn: LossFunction) -> Tensor:
        """Run the forward and backward passes. Returns this rank's term of the global loss."""
        total = torch.zeros((), device=self.hw.device)
        for part in parts:
            with norms.counting_rows(part.share > 0):
                loss = metrics.loss_of(self._forward(part, loss_fn))
                self._timed_backward(loss, part.share * self.plan.data_parallel, last=part is parts[-1])
            total = total + loss.detach() * part.share
        return total

    def _evaluate(
        self, parts: list[MicroBatch], loss_fn: LossFunction
    ) -> list[tuple[float, dict[str, float]]]:
        results = []
        for part in parts:
            with norms.counting_rows(part.share > 0):
                results.append((part.share, metrics.numbers_of(self._forward(part, loss_fn))))
        return results

    def _forward(self, part: MicroBatch, loss_fn: LossFunction) -> Any:
        training = torch.is_grad_enabled()
        label: object = None
        if self._model_ranks > 1:
            # The ranks of a split model must draw alike for a micro-batch, however often each runs it.
            label = part.number if self.model.training else (self._evaluations, part.number)
        with (
            self._timing("forward" if training else None),
            self._scope.running(training or bool(label), label),
        ):
            return loss_fn(
                self.model, batches.to_device(part.rows, self.hw.device, self.hw.capabilities.pinned_memory)
            )

    def _scaled(self, loss: Tensor, weight: float) -> Tensor:
        loss = loss if weight == 1 else loss * weight
        return self._updater.scaler.scale_loss(loss) if self._updater.scaler else loss

    def _timed_backward(self, loss: Tensor, weight: float, last: bool) -> None:
        with self._timing("backward"), neighbours.backward_of(self, loss):
            self._backward(self._scaled(loss, weight), last)

    def _step(self, divisor: float) -> None:
        self._updater.accumulating = False
        with self._timing("update"):
            report = self._update(divisor)
            for average in () if report.skipped else self._averages:
                average._update()
        scale = report.loss_scale
        self._end_step(
            report, f"its gradients {f'overflowed at loss scale {scale:g}' if scale else 'are not finite'}"
        )
        if not report.skipped:
            self._updater.rates.advance()

    def _end_step(self, report: StepReport, why_skipped: str) -> None:
        self.steps += 1
        self.last_step = report
        self._scope.start_step(self.steps)
        self._lockstep.end_step()
        self._buffers.end_step(self.steps, report.skipped)
        if report.skipped and self.rank == 0:
            log.warning("Step %d is skipped: %s. The schedule waits.", self.steps, why_skipped)

    @contextmanager
    def _timing(self, phase: str | None) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if phase:
            self.timers[phase] += time.perf_counter() - start
