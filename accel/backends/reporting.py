"""Printing from a job of many ranks."""

from typing import TextIO, TypedDict

from typing_extensions import Unpack

from accel.backends.ranks import current_ranks
from accel.backends.selection import get_accelerator


class _PrintOptions(TypedDict, total=False):
    sep: str | None
    end: str | None
    file: TextIO | None
    flush: bool


def print_rank_0(*values: object, **options: Unpack[_PrintOptions]) -> None:
    """`print`, on the job's first rank only.

    Args:
        values: What to print.
        options: `print`'s keywords. `flush` is True by default.

    Example:
        ```python
        accel.print_rank_0(f"epoch {epoch}: loss {loss:.3f}")
        ```
    """
    if current_ranks().rank == 0:
        options.setdefault("flush", True)
        print(*values, **options)


def see_memory_usage(label: str = "memory", force: bool = True) -> None:
    """Print the device's memory in use, its peak and its size, on the first rank.

    Args:
        label: The words that begin the line.
        force: As in DeepSpeed's function of this name, False prints nothing.

    Example:
        ```python
        accel.see_memory_usage("after the first step")
        ```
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
