"""Printing from a job of many ranks."""

from typing import Any

from accel.backends.ranks import current_ranks
from accel.backends.selection import get_accelerator


def print_rank_0(*values: object, **options: Any) -> None:
    """`print`, on the job's first rank only."""
    if current_ranks().rank == 0:
        print(*values, **{"flush": True, **options})


def see_memory_usage(label: str = "memory", force: bool = True) -> None:
    """Print the device's memory in use, its peak and its size, on the first rank.

    As in DeepSpeed's function of this name, `force=False` prints nothing.
    """
    if not force:
        return
    hw = get_accelerator()
    print_rank_0(
        f"{label}: {format_bytes(hw.memory_allocated())} in use, "
        f"peak {format_bytes(hw.max_memory_allocated())}, "
        f"of {format_bytes(hw.total_memory())} on {hw.current_device_name()} ({hw.capabilities.hardware})"
    )


def format_bytes(count: float) -> str:
    """In powers of 1000."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
