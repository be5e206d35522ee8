"""Reading each step's figures from the device, and showing them to the user, the log and the trackers."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from accel.backends.transfers import upload
from accel.engines.base import Engine
from accel.engines.optimizers.verdict import Verdict
from accel.launchers.processes.heartbeat import Heartbeat
from accel.launchers.terminal import warning_line
from accel.launchers.trackers import Trackers
from accel.launchers.training import metrics
from accel.launchers.training.health import Health
from accel.launchers.training.metrics import Row

# Reading a figure makes the host wait for the device, so an accelerator's figures are read in batches.
_SECONDS_BETWEEN_READS = 1.0
# Where there is no terminal to redraw a bar on.
_SECONDS_BETWEEN_LINES = 10.0
_BAR = "step {n}/{total} |{bar:20}| {desc}, {remaining} left"
_PART_NAMES = {"valid": "validation", "test": "test"}


class Monitor:
    def __init__(
        self, engine: Engine, log: Path, trackers: Trackers, health: Health, heart: Heartbeat
    ) -> None:
        self.health, self.heart = health, heart
        self._engine, self._log, self._trackers = engine, log, trackers
        self._speaks = engine.rank == 0
        self._unread: list[tuple[Row, Tensor, Tensor, int, Verdict]] = []
        self._read_at = self._printed_at = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        # A bar with no terminal draws nothing, but still formats the lines of a log.
        self._bar = tqdm(
            total=engine.plan.settings.steps,
            initial=engine.steps,
            bar_format=_BAR,
            disable=not (self._speaks and sys.stderr.isatty()),
        )
        self._began = (engine.steps, time.perf_counter())

    def add(self, loss: Tensor, tokens: int) -> None:
        """Note the step just launched, without waiting for it."""
        last = self._engine.last_step
        assert last and last.grad_norm is not None
        row: Row = {"step": self._engine.steps, "loss": None, "lr": last.lr}
        if last.loss_scale is not None:
            row["loss_scale"] = last.loss_scale
        # With the optimizer offloaded, the norm is on the host.
        self._unread.append((row, loss, upload(last.grad_norm, loss.device), tokens, last.verdict))

    def wants_to_read(self) -> bool:
        return time.perf_counter() - self._read_at >= _SECONDS_BETWEEN_READS

    def read(self) -> list[Row]:
        """Wait for the steps launched so far, and return their rows."""
        rows, losses, norms, tokens, verdicts = zip(*self._unread, strict=True)
        figures = torch.stack([*losses, *norms]).tolist()
        self._unread = []
        now = time.perf_counter()
        rate, self._read_at = sum(tokens) / (now - self._read_at), now
        for index, row in enumerate(rows):
            if verdicts[index].wait():
                row["skipped"] = True
            row |= {
                "loss": figures[index],
                "grad_norm": figures[len(rows) + index],
                "tokens_per_s": round(rate, 1),
            }
        return list(rows)

    def record(self, row: Row) -> None:
        self._trackers.log(row["step"], {name: value for name, value in row.items() if name != "step"})
        if not self._speaks:
            return
        metrics.append(self._log, [row])
        self._show(row)
        for warning in self.health.observe(row):
            tqdm.write(warning_line(warning), sys.stderr)
        if metrics.EVALUATION_STOPPED in row:
            self.say(f"step {row['step']}: the evaluation is stopped. --resume does it again.")
        for part, prefix in (("validation", "val_"), ("test", "test_")):
            figures = [
                f"{name[len(prefix) :]} {value:{'.4f' if value < 1e6 else '.4g'}}"
                for name, value in row.items()
                if name.startswith(prefix)
            ]
            if figures:
                self.say(f"step {row['step']}: {part} {', '.join(figures)}")

    def sync_log(self) -> None:
        """Before a save: a checkpoint must never be on the disk without the lines that lead up to it."""
        if self._speaks:
            metrics.append(self._log, [], durable=True)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            took = time.perf_counter() - began
            self._seconds[phase] += took
            if phase != "data":
                self._read_at += took  # Tokens per second is the rate of training alone.

    @contextmanager
    def evaluating(self, part: str, rows: int) -> Iterator[Callable[[int], None]]:
        """A function to call with the number of rows done."""
        name, began = _PART_NAMES[part], time.perf_counter()
        next_line = began + _SECONDS_BETWEEN_LINES / 5

        def show(done: int) -> None:
            nonlocal next_line
            self.heart.beat()
            bar.update(done - bar.n)
            if bar.disable and (now := time.perf_counter()) >= next_line:
                left = tqdm.format_interval((rows - done) * (now - began) / done) if done else "?"
                self.say(f"evaluating: {done:,}/{rows:,} {name} rows, {left} left (--eval-rows bounds them)")
                next_line = now + _SECONDS_BETWEEN_LINES

        with tqdm(desc=name, total=rows, unit="row", leave=False, delay=1, disable=self._bar.disable) as bar:
            yield show

    def seconds(self) -> dict[str, float]:
        """Host time in each phase since this process started."""
        phases = {"data": 0.0, **self._engine.timers, **self._seconds}
        return {phase: round(seconds, 3) for phase, seconds in phases.items()}

    def say(self, text: str) -> None:
        if self._speaks:
            tqdm.write(text)
            sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()

    def _show(self, row: Row) -> None:
        text = f"loss {row['loss']:.4f}, {row['tokens_per_s']:,.0f} tokens/s"
        step, now = row["step"], time.perf_counter()
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
            return
        (first, began), steps = self._began, self._bar.total
        if step in (first + 1, steps) or now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            left = tqdm.format_interval((steps - step) * (now - began) / max(1, step - first))
            self.say(f"step {step}/{steps}: {text}, {left} left")
            self._printed_at = now
