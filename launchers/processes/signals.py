"""Signal handlers that last for one block."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """A signal that is being ignored, as under nohup, stays so. Only the main thread can handle any."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    before = {number: signal.getsignal(number) for number in numbers}
    for number, previous in before.items():
        if not (number == signal.SIGHUP and previous == signal.SIG_IGN):
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)
