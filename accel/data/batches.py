"""Batches are tensors, or dicts and tuples of them, with a sample in each first dimension."""

from collections import UserDict
from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Any

import numpy
import torch
from torch import Tensor

from accel.backends.transfers import upload
from accel.errors import DataError
from accel.host_copies import remember


def map_columns(batch: Any, change: Callable[[Any], Any], lengths: Collection[int] = ()) -> Any:
    """Apply `change` to everything that has samples: tensors, arrays, and lists of texts or numbers.

    Any other list or tuple with none of those inside has rows if its length is in `lengths`. torch collates
    captions and file names into such tuples.
    """
    if isinstance(batch, (Tensor, numpy.ndarray)):
        return change(batch) if batch.ndim else batch
    if isinstance(batch, list) and all(isinstance(item, (str, int, float)) for item in batch):
        return change(batch)
    if isinstance(batch, (tuple, list)):
        if type(batch) in (tuple, list) and len(batch) in lengths and not _lengths(batch):
            return change(batch)
        items = [map_columns(item, change, lengths) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        columns = {key: map_columns(value, change, lengths) for key, value in batch.items()}
        if not isinstance(batch, UserDict):
            return columns
        # Transformers' tokenizers return one, and loss functions read it by attribute.
        same_kind = copy(batch)
        same_kind.data = columns
        return same_kind
    return batch


def _lengths(batch: Any) -> set[int]:
    lengths: set[int] = set()
    map_columns(batch, lambda column: lengths.add(len(column)))
    return lengths


def count_rows(batch: Any) -> int:
    sizes = _lengths(batch)
    if len(sizes) != 1:
        found = (
            f"has tensors of {sorted(sizes)} rows" if sizes else f"is a {type(batch).__name__} with no rows"
        )
        raise DataError(
            f"A batch is a tensor, or a dict or tuple of tensors with the same number of rows; "
            f"this one {found}."
        )
    return sizes.pop()


def take_rows(batch: Any, start: int, stop: int) -> Any:
    return map_columns(batch, lambda column: column[start:stop], _lengths(batch))


def rank_share(rows: int, ranks: int, rank: int) -> tuple[int, int]:
    """A rank's range of samples. Sizes differ by at most one, and no sample is dropped or repeated."""
    size, spare = divmod(rows, ranks)
    start = rank * size + min(rank, spare)
    return start, start + size + (rank < spare)


def to_device(batch: Any, device: torch.device, pin: bool = True) -> Any:
    """The batch on `device`. `host_copy` can read its tensors afterwards without waiting for the device.

    With `pin`, and a device that has page-locked memory, the copy does not hold up the host.
    """

    def move(column: Any) -> Any:
        if not isinstance(column, Tensor):
            return column
        if not column.is_cpu or device.type == "cpu" or column.layout != torch.strided:
            return column.to(device)
        moved = upload(column, device) if pin else column.to(device)
        remember(moved, column)
        return moved

    return map_columns(batch, move)
