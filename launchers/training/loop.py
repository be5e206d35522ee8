"""The training loop."""

import math
from dataclasses import dataclass

from accel.engines.base import Engine
from accel.errors import AccelError
from accel.launchers.tasks import Task
from accel.launchers.training.checkpoints import Checkpoints, Progress
from accel.launchers.training.health import Fuse, all_skipped, has_diverged, not_finite
from accel.launchers.training.metrics import EVALUATION_STOPPED, Row
from accel.launchers.training.monitor import Monitor
from accel.launchers.training.steps import Prefetcher, take_step
from accel.launchers.training.stopping import StopRequest
from accel.parallel import world
from accel.plan.settings import Settings

# Micro-batches that a rank evaluates between two looks for a signal.
_EVALUATION_PASSES = 4


class _Stopped(Exception):
    """A signal came during an evaluation."""


@dataclass
class Loop:
    engine: Engine
    task: Task
    monitor: Monitor
    checkpoints: Checkpoints
    stop: StopRequest
    # Rows of training data used so far.
    position: int

    def train(self) -> None:
        """Until the last step or a signal."""
        engine, monitor, checkpoints = self.engine, self.monitor, self.checkpoints
        settings = engine.plan.settings
        assert settings.batch
        first, last, fuse = engine.steps + 1, last_step(settings), Fuse(settings)
        on_host = engine.hw.capabilities.host_memory
        # On the host, a second thread would only take a core from the step.
        batches = Prefetcher(self.task, ahead=not on_host)

        for step in range(first, last + 1):
            with monitor.heart.timed(not (settings.compile and step == first)):
                take_step(engine, batches, self.position, monitor)
            self.position += settings.batch

            # Clocks and signals differ between ranks, so the ranks vote. The vote never involves the device.
            own = bool(self.stop), checkpoints.is_overdue(), checkpoints.has_failed(), monitor.wants_to_read()
            stopping, overdue, failed, reading = map(any, zip(*world.gather_numbers(*own), strict=True))
            ending = stopping or step == last
            saving = ending or overdue or is_due(step, settings.save_every)
            if not (on_host or failed or reading or saving or is_due(step, settings.eval_every)):
                continue
            if failed:
                checkpoints.wait()

            rows = monitor.read()
            for row in rows:
                if cause := fuse.blown(row):
                    monitor.record(row)
                    raise self._failure(cause)
                if row is not rows[-1] or has_diverged(row):
                    monitor.record(row)
            if has_diverged(row):
                if ending:
                    raise self._failure(not_finite(step, "at the end"))
                continue
            if saving:
                self._save(row)
            if self.finish_step(row, saved=saving) or ending:
                return self._check_the_end(row)
            checkpoints.tidy()

    def finish_step(self, row: Row, saved: bool = True) -> bool:
        """Evaluate where that is due, then write the step's line. Return whether a signal cut that short."""
        settings, step = self.engine.plan.settings, row["step"]
        plain = dict(row)
        if step == last_step(settings) or is_due(step, settings.eval_every):
            try:
                row |= self._evaluate("valid", "val")
                row |= self._evaluate("test", "test") if step == settings.steps else {}
            except _Stopped:
                row[EVALUATION_STOPPED] = True
            if not saved and (EVALUATION_STOPPED in row or self.checkpoints.is_best(row.get("val_loss"))):
                self._save(plain)
            row |= {f"seconds_{phase}": seconds for phase, seconds in self.monitor.seconds().items()}
        self.monitor.record(row)
        return EVALUATION_STOPPED in row

    def _evaluate(self, part: str, prefix: str) -> Row:
        settings = self.engine.plan.settings
        assert settings.batch and settings.micro_batch
        passes = _EVALUATION_PASSES * settings.pipeline * self.engine.plan.data_parallel
        rows, size = min(settings.batch, passes * settings.micro_batch), self.task.size(part)
        total = min(size, settings.eval_rows or size)
        with self.monitor.timing("evaluation"), self.monitor.evaluating(part, total) as show:

            def between_batches(done: int) -> None:
                show(done)
                if world.any_rank(bool(self.stop)):
                    raise _Stopped

            # A compiled model is compiled again for evaluation.
            with self.monitor.heart.timed(not settings.compile):
                figures = self.task.evaluate(self.engine, part, rows, settings.eval_rows, between_batches)
        return {f"{prefix}_{name}": value for name, value in figures.items()}

    def _save(self, row: Row) -> None:
        with self.monitor.timing("save"), self.monitor.heart.timed(False):
            self.monitor.sync_log()
            self.checkpoints.save(self.engine, Progress(self.position, row))
            world.barrier()

    def _check_the_end(self, row: Row) -> None:
        """No later step will show what the last update did to the weights, so look."""
        engine, task, step = self.engine, self.task, row["step"]
        if (loss := row.get("val_loss")) is None:
            batch = task.train_batch(self.position, engine.plan.data_parallel)
            with self.monitor.heart.timed(False):
                loss = engine.eval_step(engine.shard(batch), task.loss_fn, count=task.count)[0].get("loss", 0)
            self.monitor.health.vouch(step, loss)
        if not math.isfinite(loss):
            raise self._failure(not_finite(step, "since the last update"))
        if step == engine.plan.settings.steps and not world.any_rank(self.monitor.health.updated):
            raise self._failure(all_skipped(row, "The run's steps"))

    def _failure(self, cause: str) -> AccelError:
        with self.monitor.heart.timed(False):
            return AccelError(f"{cause}{self.checkpoints.way_back()}")


def last_step(settings: Settings) -> int:
    assert settings.steps
    return min(settings.steps, settings.stop_at or settings.steps)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
