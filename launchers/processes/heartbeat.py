"""How a rank of `accel train` shows its launcher that it makes progress. watchdog.py reads it."""

import faulthandler
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

# The launcher's scratch folder for this attempt.
FOLDER_VARIABLE = "ACCEL_WATCH_FOLDER"
# Beats so far, the timeout in seconds, and whether the work in hand may take any time.
RECORD = struct.Struct("<Qd?")
# Has a rank write its stack. A process with no handler ignores it.
STACK_SIGNAL = getattr(signal, "SIGURG", 0)


class Heartbeat:
    """Does nothing in a process that accel's launcher did not start."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._beats, self._untimed = 0, True
        self._file: IO[bytes] | None = None

    @contextmanager
    def connected(self) -> Iterator[None]:
        with ExitStack() as held:
            if folder := os.environ.get(FOLDER_VARIABLE):
                own = Path(folder, os.environ["RANK"])
                faulthandler.register(STACK_SIGNAL, held.enter_context(own.with_suffix(".stack").open("w")))
                held.callback(faulthandler.unregister, STACK_SIGNAL)
                self._file = held.enter_context(own.with_suffix(".beat").open("wb", buffering=0))
                self.beat()
            yield

    def beat(self) -> None:
        self._beats += 1
        if self._file:
            os.pwrite(self._file.fileno(), RECORD.pack(self._beats, self._timeout, self._untimed), 0)

    @contextmanager
    def timed(self, timed: bool = True) -> Iterator[None]:
        """Whether beats must come in time within this block. Outside any, they need not."""
        before, self._untimed = self._untimed, not timed
        self.beat()
        try:
            yield
        finally:
            self._untimed = before
            self.beat()
