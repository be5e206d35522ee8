"""Which storages hold real values. Scripts steer by small tensors, so those are still computed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from accel.simulators.vendor_driver import _view

# Never written; made from stand-ins; and what a card would hold.
BLANK, GUESSED, KNOWN = range(3)

# The most elements that are computed. Integers and booleans are token ids, masks and indices.
MOST_INTEGERS = 2**21
MOST_FLOATS = 2**16
# Stand-ins would overflow on their way through a whole model, so they last only as losses and norms.
MOST_GUESSES = 2**10


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def grade_of(tensors: Iterable[Tensor]) -> int:
    """The lowest among them."""
    return min(
        (getattr(tensor.untyped_storage(), "_accel_grade", KNOWN) for tensor in tensors), default=KNOWN
    )


def set_grade(tensor: Tensor, grade: int) -> None:
    tensor.untyped_storage()._accel_grade = grade  # type: ignore[attr-defined]


def is_small(tensor: Tensor, grade: int = KNOWN) -> bool:
    """Whether it is worth computing from values of this grade."""
    floats = MOST_FLOATS if grade == KNOWN else MOST_GUESSES
    return tensor.numel() <= (floats if is_float(tensor.dtype) else MOST_INTEGERS)


def fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()


def on_the_host(tensor: Tensor) -> Tensor:
    """The same memory, outside autograd."""
    return _view(tensor)


def stand_in(dtype: torch.dtype, operator: str = "") -> int:
    """What lets a step go on: a finite loss, no overflow, a valid index, a count to divide by."""
    return int(is_float(dtype) or operator in ("all", "sum", "count_nonzero"))


def lose(tensor: Tensor, value: int | None = None) -> None:
    """Its values were not computed. A tiny tensor is given `value`, or else keeps what it had."""
    tiny = tensor.untyped_storage().nbytes() <= MOST_GUESSES * tensor.element_size()
    if tiny and value is not None and tensor.numel():
        on_the_host(tensor).fill_(value)
    set_grade(tensor, GUESSED if tiny else BLANK)


def spread(indices: Tensor, choices: int) -> None:
    """Take each choice in turn, so that a router gives its experts equal shares."""
    turns = torch.arange(indices.numel(), device="cpu") % max(choices, 1)
    on_the_host(indices).copy_(turns.view(indices.shape))
    set_grade(indices, GUESSED)
