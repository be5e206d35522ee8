"""Finding the rank that holds up a job, from the launcher. Ranks report through heartbeat.py."""

import os
import re
import signal
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from accel.launchers.processes.heartbeat import RECORD, STACK_SIGNAL

_POLL_SECONDS = 0.25
_STACK_SECONDS = 2
# If this machine's ranks are all waiting, another machine's launcher gets this long to name the hung one.
_OTHER_MACHINES_SECONDS = 10
_STACKS_SHOWN, _FRAMES_SHOWN = 2, 12
# The innermost frame of a rank that is waiting for another.
_WAITING = re.compile(
    r"/(torch/distributed|torch/nn/parallel|deepspeed|accel/engines)/| in _engine_run_backward$"
)


class Watchdog:
    def __init__(self, folder: Path, pids: Mapping[int, int], other_machines: bool) -> None:
        self._folder, self._pids = folder, pids
        self._extra_wait = _OTHER_MACHINES_SECONDS * other_machines
        self._beats = dict.fromkeys(pids, 0)
        self._idle = dict.fromkeys(pids, 0.0)
        self._polled_at = time.monotonic()

    def verdict(self) -> str | None:
        """What to tell the user, once a rank has been silent for longer than its timeout."""
        if (passed := time.monotonic() - self._polled_at) < _POLL_SECONDS:
            return None
        self._polled_at += passed
        records = {rank: self._record(rank) for rank in self._pids}
        stopped = [rank for rank, pid in self._pids.items() if _is_stopped(pid)]
        for rank, (beats, _, untimed) in records.items():
            silent = beats == self._beats[rank] and (rank in stopped or not untimed)
            # Time for which this process was itself suspended, with the whole job, does not count.
            self._idle[rank] = self._idle[rank] + min(passed, 1) if silent else 0
            self._beats[rank] = beats
        timeout = max(timeout for _, timeout, _ in records.values())
        overdue = max(self._idle.values()) - timeout
        if not timeout or overdue < 0:
            return None
        stacks = self._stacks([rank for rank, (beats, _, _) in records.items() if beats])
        busy = [rank for rank, stack in stacks.items() if stack and not _WAITING.search(stack[-1])]
        if not (stopped or busy) and overdue < self._extra_wait:
            return None
        culprits = stopped or busy or list(self._pids)
        named = (
            f"rank {culprits[0]} has" if len(culprits) == 1 else f"ranks {', '.join(map(str, culprits))} have"
        )
        lines = [
            f"Stack of rank {rank} (most recent call last):\n" + "\n".join(shortened(stacks[rank]))
            for rank in culprits[:_STACKS_SHOWN]
            if stacks.get(rank)
        ]
        what = "been stopped by a signal" if stopped else "made no progress"
        advice = "" if stopped else " If one pass really takes that long, raise --hang-timeout."
        return "\n".join([*lines, f"accel: {named} {what} for {timeout:g} s.{advice}"])

    def _record(self, rank: int) -> tuple[int, float, bool]:
        with suppress(OSError, struct.error):
            return RECORD.unpack((self._folder / f"{rank}.beat").read_bytes())
        return 0, 0, True

    def _stacks(self, ranks: list[int]) -> dict[int, list[str]]:
        files = {rank: self._folder / f"{rank}.stack" for rank in ranks}
        before = {rank: file.stat().st_size for rank, file in files.items()}
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(self._pids[rank], STACK_SIGNAL)
                os.kill(self._pids[rank], signal.SIGCONT)
        deadline = time.monotonic() + _STACK_SECONDS
        while True:
            time.sleep(0.1)
            dumps = {rank: file.read_bytes()[before[rank] :] for rank, file in files.items()}
            if all(dumps.values()) or time.monotonic() > deadline:
                break
        # faulthandler writes the main thread last, and its innermost frame first.
        main_threads = {rank: dump.decode(errors="replace").split("\n\n")[-1] for rank, dump in dumps.items()}
        return {rank: re.findall(r"(?m)^  File .*", text)[::-1] for rank, text in main_threads.items()}


def shortened(stack: list[str]) -> list[str]:
    """The innermost frames, after those of the training loop, which say where in the run the rank is."""
    outer, inner = stack[:-_FRAMES_SHOWN], stack[-_FRAMES_SHOWN:]
    return [*(frame for frame in outer if "/launchers/training/" in frame), *(outer and ["  ..."]), *inner]


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
