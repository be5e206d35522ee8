"""Text on its way to a person."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from accel.backends.ranks import current_ranks
from accel.printing import printable


def say(text: str) -> None:
    """Print once per job."""
    if current_ranks().rank == 0:
        print(printable(text), flush=True)


def warn(text: str) -> None:
    """Print once per job, on standard error."""
    if current_ranks().rank == 0:
        print(warning_line(text), file=sys.stderr, flush=True)


def warning_line(warning: object) -> str:
    return f"accel: warning: {printable(str(warning))}"


def error_line(error: object) -> str:
    return f"accel: error: {printable(str(error))}"


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Output that nobody reads any more, as after `| head` or a closed terminal, is dropped."""
    out: Any = _IgnoringWriteErrors(sys.stdout)
    err: Any = _IgnoringWriteErrors(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield


class _IgnoringWriteErrors:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *args: str) -> None:
        try:
            method(*args)
        except OSError:
            # Python would fail again when it flushes at exit.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
