"""One update from the next rows of a task."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from accel.data.batches import count_rows, take_rows, to_device
from accel.engines.base import Engine
from accel.engines.step.metrics import loss_of
from accel.launchers.tasks import Task
from accel.launchers.tasks.base import Batch
from accel.launchers.training.monitor import Monitor

# A global batch with more tokens or micro-batches than these is never held whole.
_WHOLE_TOKENS, _WHOLE_PARTS = 2**22, 2**12


class Prefetcher:
    """Makes the next training batch in a thread, while the host launches the current step."""

    def __init__(self, task: Task, ahead: bool) -> None:
        self.task = task
        self._thread = ThreadPoolExecutor(1, "accel-prefetch") if ahead else None
        self._next: dict[tuple[int, int], Future[Batch]] = {}

    def batch(self, position: int, rows: int) -> Batch:
        ready = self._next.pop((position, rows), None)
        batch = ready.result() if ready else self.task.train_batch(position, rows)
        if self._thread:
            following = position + rows, rows
            self._next = {following: self._thread.submit(self.task.train_batch, *following)}
        return batch


def take_step(engine: Engine, batches: Prefetcher, position: int, monitor: Monitor) -> None:
    settings, task = engine.plan.settings, batches.task
    assert settings.batch and settings.accumulation

    def loss_fn(model: torch.nn.Module, rows: Batch) -> dict[str, Tensor]:
        monitor.heart.beat()
        return task.loss_fn(model, rows)

    is_large = settings.batch * task.seq_len > _WHOLE_TOKENS or settings.accumulation > _WHOLE_PARTS
    # A pipeline schedules all of a step's micro-batches at once.
    if is_large and settings.accumulation > 1 and settings.pipeline == 1:
        return _step_in_parts(engine, task, range(position, position + settings.batch), monitor)
    with monitor.timing("data"):
        batch = batches.batch(position, settings.batch)
        rows = engine.shard(batch)
    monitor.add(engine.train_step(rows, loss_fn, count=task.count), task.tokens(batch))


def _step_in_parts(engine: Engine, task: Task, numbers: range, monitor: Monitor) -> None:
    """Makes the rows of one micro-batch of each rank at a time."""
    size = (engine.plan.settings.micro_batch or 1) * engine.plan.data_parallel
    total, weights, tokens, unit = torch.zeros((), device=engine.hw.device), 0.0, 0, 0.0
    for batch in task.batches("train", numbers, size, lambda done: monitor.heart.beat()):
        # The weights of a step add up to about one, as a loss scale expects.
        unit = unit or size / len(numbers) / max(1, task.count(batch))
        rows = engine.shard(batch)
        weight = task.count(rows) * unit if count_rows(rows) else 0
        # A rank with nothing to count keeps in step with the others on their rows.
        rows = rows if weight else take_rows(batch, 0, engine.plan.settings.micro_batch or 1)
        loss = loss_of(task.loss_fn(engine.model, to_device(rows, engine.hw.device)))
        engine.backward(loss, count=weight)
        total, weights, tokens = total + loss.detach() * weight, weights + weight, tokens + task.tokens(batch)
    engine.step()
    monitor.add(engine.reduce(total) / engine.reduce(weights), tokens)
