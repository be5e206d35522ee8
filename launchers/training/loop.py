"""The training loop."""

from accel.engines import world
from accel.engines.base import Engine
from accel.launchers.tasks import Task
from accel.launchers.training.checkpoints import Checkpoints, Progress
from accel.launchers.training.metrics import Row, valid_json
from accel.launchers.training.monitor import Monitor, divergence, has_diverged
from accel.launchers.training.stopping import StopRequest
from accel.plan.settings import Settings


def train(
    engine: Engine, task: Task, position: int, monitor: Monitor, checkpoints: Checkpoints, stop: StopRequest
) -> None:
    """Train until the last step or a signal. `position` counts the rows used so far."""
    settings = engine.plan.settings
    assert settings.batch
    last = last_step(settings)
    on_host = engine.hw.capabilities.host_memory

    for step in range(engine.steps + 1, last + 1):
        with monitor.timing("data"):
            batch = task.train_batch(position, settings.batch)
            rows = engine.shard(batch)
        loss = engine.train_step(rows, task.loss_fn, count=task.count)
        position += settings.batch
        monitor.add(loss, task.tokens(batch))

        # Clocks and signals differ between ranks, so the ranks vote. The vote never involves the device.
        paused = world.any_rank(bool(stop) or monitor.wants_to_read())
        stopping = paused and world.any_rank(bool(stop))
        saving = stopping or step == last or is_due(step, settings.save_every)
        if not (on_host or paused or saving or is_due(step, settings.eval_every)):
            continue

        row = monitor.read()
        if has_diverged(row):
            monitor.record(row)
            if stopping or step == last:
                raise divergence(row, "at the end")
            continue
        if saving:
            with monitor.timing("save"):
                monitor.sync_log()
                checkpoints.save(engine, Progress(position, valid_json(row)))
        finish_step(engine, task, row, monitor)
        if stopping:
            return


def finish_step(engine: Engine, task: Task, row: Row, monitor: Monitor) -> None:
    """Evaluate where that is due, then write the step's line."""
    settings, step = engine.plan.settings, row["step"]
    assert settings.batch
    if step == last_step(settings) or is_due(step, settings.eval_every):
        parts = {"valid": "val", "test": "test"} if step == settings.steps else {"valid": "val"}
        with monitor.timing("evaluation"):
            for part, prefix in parts.items():
                figures = task.evaluate(engine, part, settings.batch)
                row |= {f"{prefix}_{name}": value for name, value in figures.items()}
        row |= {f"seconds_{phase}": seconds for phase, seconds in monitor.seconds().items()}
    monitor.record(row)


def last_step(settings: Settings) -> int:
    assert settings.steps
    return min(settings.steps, settings.stop_at or settings.steps)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
