"""Work that one rank does for the whole job."""

from collections.abc import Callable
from typing import Any, TypeVar

from accel.backends.ranks import current_ranks
from accel.parallel import world

Result = TypeVar("Result")


def on_first_rank(work: Callable[..., Result], *args: object) -> Result:
    """Every rank gets the result, or raises the error, so that none is left waiting for another."""
    is_first = current_ranks().rank == 0
    results: list[Any] = world.together(lambda: work(*args) if is_first else None)
    return results[0]
