"""Marking a file as in use, so that another process leaves it in place. A mark ends with its process."""

import sys
from contextlib import suppress
from typing import IO

# Windows itself refuses to remove a file that is open.
if sys.platform != "win32":
    import fcntl


def mark_in_use(file: IO[bytes]) -> None:
    """Until the file, and every memory map of it, is closed."""
    if sys.platform != "win32":
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_SH)


def claim_if_unused(file: IO[bytes]) -> bool:
    """Whether nobody has marked it. If so, nobody can until it is closed."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
