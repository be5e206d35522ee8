"""The step that all engines share: split, weight, backward, update."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.ranks import current_ranks
from accel.engines import batches, metrics, micro_batches, saving, world
from accel.engines.loader import Loader, Positions
from accel.engines.micro_batches import Count, MicroBatch
from accel.engines.pieces import Piece
from accel.engines.scope import ForwardScope
from accel.engines.source import Source
from accel.engines.updater import StepReport, Updater
from accel.errors import SettingsError
from accel.plan.plan import Plan

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Any]]

log = logging.getLogger("accel")


class Engine(ABC):
    """Trains one model under one plan. Every rank must call each method, in the same order.

    A subclass places the model, and has each backward pass average gradients over the data-parallel ranks.
    """

    # Whether no rank holds all the masters.
    _sharded = False
    # Whether each pass communicates, so that all ranks must run equally many.
    _in_step = False

    def __init__(self, source: Source, plan: Plan, hw: Accelerator) -> None:
        self.plan, self.hw, self.model = plan, hw, source.model
        self.rank, self.world_size = current_ranks().rank, plan.world_size
        self.steps = 0
        self.last_step: StepReport | None = None
        self.timers = {"forward": 0.0, "backward": 0.0, "update": 0.0}
        self._source = source
        self._model_ranks = plan.world_size // plan.data_parallel
        self._data_rank = self.rank // self._model_ranks
        self._pending_passes, self._pending_items = 0, 0.0
        self._positions = Positions()
        self._scope = ForwardScope.attach(
            self.model, plan.settings, self.rank // plan.settings.tensor_parallel
        )
        # Every parameter of accel's own models is in every graph, which spares the search.
        self._may_skip_parameters = plan.settings.find_unused_parameters and not source.shape.architecture
        self._pieces = self._place()
        self._updater = Updater(self._pieces, source.trainable, self._sharded, plan, hw)

    @abstractmethod
    def _place(self) -> list[Piece]:
        """Put this rank's part of the model on its device."""

    @abstractmethod
    def _update(self, divisor: float) -> StepReport:
        """Hand the averaged gradients to the masters, run the updater, and publish the result."""

    @abstractmethod
    def _publish(self) -> None:
        """Bring the weights that the model computes with in line with the masters."""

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
        try:
            loss = world.sum_over_ranks(self._train(parts, loss_fn))
        except BaseException:
            # A script may go on after running out of memory, or a notebook after an interrupt.
            self.model.zero_grad()
            raise
        self._step(1.0)
        return loss

    def eval_step(
        self, batch: Any, loss_fn: LossFunction, count: Count | None = None
    ) -> tuple[dict[str, float], float]:
        """The global mean of each number that `loss_fn` returns, and how many items the means are over."""
        parts, total = micro_batches.split(batch, count, self.plan, self._in_step)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                results = self._evaluate(parts, loss_fn) if parts else []
        finally:
            for module, training in modes:
                module.training = training
        return metrics.weighted_means(results), total

    def backward(self, loss: Tensor, count: float | None = None) -> None:
        """Add one micro-batch's gradients. With `count`, given on all ranks, its items are its weight."""
        accumulation = self.plan.settings.accumulation or 1
        self._pending_passes += 1
        self._pending_items += float(count or 0)
        weight = 1 / accumulation if count is None else float(count)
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
            self._step(items or 1.0)

    def loader(self, dataset: Any, batch: int | None = None, shuffle: bool = True, **options: Any) -> Loader:
        """This rank's rows of each global batch. Checkpoints keep its place. `options` are DataLoader's."""
        batch = batch or self.plan.settings.batch
        if not batch:
            raise SettingsError("The loader needs the global batch. Pass batch=N to it or to accel.prepare.")
        place = (self.plan.data_parallel, self._data_rank)
        if not shuffle:
            return Loader(dataset, batch, None, place, [0], 0, options)
        slot = self._positions.slot_of(dataset)
        return Loader(dataset, batch, self.plan.settings.seed, place, self._positions.rows, slot, options)

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all data-parallel ranks, in order. Their numbers may differ."""
        return metrics.gather(rows, self._model_ranks)

    def reduce(self, value: Any, how: str = "sum") -> Any:
        """The sum, mean, max or min of a number or tensor over the data-parallel ranks."""
        return metrics.reduce(value, how, self._model_ranks)

    def state_dict(self) -> dict[str, Tensor]:
        """Whole fp32 weights on the host, under the model's own names, on every rank."""
        return saving.whole_weights(self._source, self._pieces, self._sharded)

    def save(
        self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None, frozen: bool = True
    ) -> None:
        """Write a checkpoint for any engine. `extra` is JSON; `frozen=False` omits frozen weights."""
        progress = {"step": self.steps, "positions": self._positions.rows, "extra": dict(extra or {})}
        saving.save(path, self._source, self._pieces, self._updater, self.plan.settings, progress, frozen)

    def load(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Continue from a checkpoint, and return its `extra`. Nothing changes if it is refused."""
        checkpoint = saving.load(path, self._source, self._pieces, self._updater, self.plan.settings)
        self._publish()
        self.steps = checkpoint.step
        self._scope.start_step(self.steps)
        self._positions.restore(checkpoint.contents["positions"])
        return checkpoint.extra

    def _train(self, parts: list[MicroBatch], loss_fn: LossFunction) -> Tensor:
        """Run the forward and backward passes. Returns this rank's term of the global loss."""
        total = torch.zeros((), device=self.hw.device)
        for number, part in enumerate(parts, 1):
            loss = metrics.loss_of(self._forward(part, loss_fn))
            self._timed_backward(loss, part.share * self.plan.data_parallel, last=number == len(parts))
            total = total + loss.detach() * part.share
        return total

    def _evaluate(
        self, parts: list[MicroBatch], loss_fn: LossFunction
    ) -> list[tuple[float, dict[str, float]]]:
        return [(part.share, metrics.numbers_of(self._forward(part, loss_fn))) for part in parts]

    def _forward(self, part: MicroBatch, loss_fn: LossFunction) -> Any:
        training = torch.is_grad_enabled()
        with self._timing("forward" if training else None), self._scope.running(training):
            return loss_fn(
                self.model, batches.to_device(part.rows, self.hw.device, self.hw.capabilities.pinned_memory)
            )

    def _scaled(self, loss: Tensor, weight: float) -> Tensor:
        loss = loss if weight == 1 else loss * weight
        return self._updater.scaler.scale_loss(loss) if self._updater.scaler else loss

    def _timed_backward(self, loss: Tensor, weight: float, last: bool) -> None:
        with self._timing("backward"):
            self._backward(self._scaled(loss, weight), last)

    def _step(self, divisor: float) -> None:
        with self._timing("update"):
            report = self._update(divisor)
        scale = f" at loss scale {report.loss_scale:g}" if report.loss_scale else ""
        self._end_step(report, f"its gradients overflowed{scale}")

    def _end_step(self, report: StepReport, why_skipped: str) -> None:
        self.steps += 1
        self.last_step = report
        self._scope.start_step(self.steps)
        if report.skipped and self.rank == 0:
            log.warning("Step %d is skipped: %s. The schedule waits.", self.steps, why_skipped)

    @contextmanager
    def _timing(self, phase: str | None) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if phase:
            self.timers[phase] += time.perf_counter() - start
