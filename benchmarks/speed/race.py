"""Timing contestants against each other, on a machine whose speed drifts.

Each round starts a fresh process for every contestant. They then take short turns, one at a time and in
rotating order, so that a slow spell falls on all alike.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.speed.workloads import WORKLOADS


@dataclass
class Record:
    # A step's mean time in each turn.
    seconds: list[float] = field(default_factory=list)
    # Of every step of the last round, warm-up included.
    losses: list[float] = field(default_factory=list)
    # The most over all rounds. On the CPU it is the whole process's resident size.
    peak_bytes: int = 0
    error: str | None = None
    # accel's times in the same turns, where the contestants ran in several heats.
    beside: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(
    names: list[str], workload: str, precision: str, rounds: int, turns: int, steps: int
) -> dict[str, Record]:
    """`names` are functions of `contestants`. One that fails is recorded, and the others go on."""
    records = {name: Record() for name in names}
    for number in range(rounds):
        print(
            f"round {number + 1} of {rounds} on {workload}: {', '.join(names)}", file=sys.stderr, flush=True
        )
        with ExitStack() as held:
            workers = [
                held.enter_context(closing(_Worker(name, workload, precision, record)))
                for name, record in records.items()
                if not record.error
            ]
            for worker in workers:
                worker.answer()
            for worker in workers:
                worker.record.losses.clear()
                worker.take_turn(steps, timed=False)
            for turn in range(turns):
                for place in range(len(workers)):
                    workers[(number + turn + place) % len(workers)].take_turn(steps)
    return records


class _Worker:
    def __init__(self, name: str, workload: str, precision: str, record: Record) -> None:
        self.record = record
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, workload, precision, self._log))
        self._process.start()
        theirs.close()

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(10)
            said = self._log.read_text(errors="replace") if self._log.exists() else ""
            print(said[-3000:], file=sys.stderr)
            last_line = said.strip().rpartition("\n")[2] if self._process.exitcode == 1 else ""
            self.record.error = last_line or f"ended with status {self._process.exitcode}"
            return None

    def take_turn(self, steps: int, timed: bool = True) -> None:
        if self.record.error:
            return
        # The last contestant's threads spin for a while before they sleep.
        time.sleep(0.02)
        if self._process.is_alive():
            self._pipe.send(steps)
        if answer := self.answer():
            seconds, losses, peak = answer
            self.record.seconds += [seconds / steps] if timed else []
            self.record.losses += losses
            self.record.peak_bytes = max(self.record.peak_bytes, peak)

    def close(self) -> None:
        self._pipe.close()
        self._process.join(20)
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def _serve(pipe: Connection, name: str, workload: str, precision: str, log: Path) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        import accel
        from benchmarks.speed import contestants

        hw = accel.get_accelerator()
        step = getattr(contestants, name)(contestants.Setup(WORKLOADS[workload], precision, log.parent))
        pipe.send("ready")
        while True:
            steps = pipe.recv()
            hw.synchronize()
            start = time.perf_counter()
            losses = [step() for _ in range(steps)]
            hw.synchronize()
            seconds = time.perf_counter() - start
            pipe.send(
                (seconds, [float(loss) for loss in losses if loss is not None], hw.max_memory_allocated())
            )
    except EOFError:
        return
    except Exception:
        traceback.print_exc()
        os._exit(1)
