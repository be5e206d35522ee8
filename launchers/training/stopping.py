"""Turning a signal on any one rank into a stop of all ranks after the same step."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from accel.backends.ranks import current_ranks
from accel.launchers.processes.rank import ATTEMPT_VARIABLE
from accel.launchers.processes.signals import handling


class StopRequest:
    """Says whether this process has been asked to stop. The loop asks the other ranks."""

    def __init__(self) -> None:
        self._since: float | None = None

    def __bool__(self) -> bool:
        return self._since is not None

    @contextmanager
    def listening(self) -> Iterator[None]:
        names = ("SIGTERM", "SIGINT", "SIGHUP")
        with handling([getattr(signal, name) for name in names if hasattr(signal, name)], self._on_signal):
            yield

    def _on_signal(self, number: int, frame: object) -> None:
        if self._since is None:
            self._since = time.monotonic()
            if number == signal.SIGINT and current_ranks().rank == 0:
                with suppress(OSError):  # Not `print`, which this handler may have interrupted.
                    os.write(2, b"\naccel: saving after this step. Ctrl-C again quits without saving.\n")
        # One key press can arrive twice, from the terminal and from a launcher. A later one quits at once.
        elif time.monotonic() - self._since > 1 and (
            number == signal.SIGINT or (number == signal.SIGTERM and _is_alone())
        ):
            raise KeyboardInterrupt


def _is_alone() -> bool:
    """Whether no launcher is above. One may forward a scheduler's SIGTERM late, which is not a second one."""
    return current_ranks().world_size == 1 and ATTEMPT_VARIABLE not in os.environ
