"""Saving while training goes on: the state is copied to host memory, and a thread writes and commits it."""

import threading
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel.backends.host import host_memory
from accel.backends.ranks import current_ranks
from accel.checkpoint import writer
from accel.parallel import world

# Less than this on each rank is written sooner than a thread is worth.
SMALL_BYTES = 2**24


class BackgroundSaver:
    """Every rank must call `save` and `wait` alike. One checkpoint is under way at a time."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._group: ProcessGroup | None = None

    def save(self, save: Callable[[], None]) -> None:
        """Call `save`, which writes one checkpoint, and keep its writing back for the thread."""
        self.wait()
        room = _spare_memory()
        with writer.postponing(room) as postponed:
            save()
        if not world.any_rank(room - postponed.room > SMALL_BYTES):
            self._finish(postponed, world.host_group() if world.size() > 1 else None)
            return self.wait()
        if world.size() > 1 and self._group is None:
            # The thread's messages must not mix with those of the training.
            self._group = dist.new_group(backend="gloo")
        self._thread = threading.Thread(target=self._finish, args=(postponed, self._group), daemon=True)
        self._thread.start()

    def is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is whole on the disk, or raise what stopped it, alike on all ranks."""
        if self._thread:
            self._thread.join()
        error, self.error, self._thread = self.error, None, None
        if error:
            raise error

    def _finish(self, postponed: writer.Postponed, group: ProcessGroup | None) -> None:
        try:
            written = _together(postponed.write_files, group)
            _together(lambda: postponed.commit(written), group)
        except Exception as error:
            postponed.discard()
            self.error = error


def _together(work: Callable[[], Any], group: ProcessGroup | None) -> list[Any]:
    if group is None:
        return [work()]
    outcomes: list[Any] = [None] * world.size()
    try:
        outcome = work()
    except Exception as error:
        outcome = error
    dist.all_gather_object(outcomes, outcome, group=group)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
        raise errors[0]
    return outcomes


def _spare_memory() -> int:
    """A rank's share of half of the host memory that is free."""
    ranks = current_ranks().local_world_size
    free = min(psutil.virtual_memory().available, host_memory() - ranks * psutil.Process().memory_info().rss)
    return max(0, free) // 2 // ranks
