"""Shares out a stream, which has no indices: every rank reads it, and keeps its samples of each batch."""

import logging
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import Tensor, uint8
from torch.utils.data import DataLoader, IterableDataset

from accel.data.batches import count_rows, map_columns, take_rows
from accel.data.fetching import Share, share_of
from accel.data.positions import Place
from accel.data.randomness import derive_seed, host_state_kept, seed_host

log = logging.getLogger("accel")


class Stream(IterableDataset):
    """Any iterable, as a dataset."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)


def shares(loader: DataLoader, seed: int, epoch: int, place: Place) -> Iterator[Share]:
    """One epoch. From the first batch in which the ranks' streams differ, each rank keeps all of its own."""
    batches, apart, no_rows = None, False, None
    for number in count():
        with host_state_kept():
            seed_host(derive_seed(seed, epoch, number, place.rank if apart else 0, "stream"))
            batches = iter(loader) if batches is None else batches
            batch = next(batches, None)
        if place.ranks == 1:
            if batch is None:
                return
            yield Share(batch, 1.0, _checksum(batch))
            continue
        marks = place.exchange(None if batch is None else (count_rows(batch), _checksum(batch)))
        if not any(marks):
            return
        if not apart and len(set(marks)) > 1:
            apart = True
            if place.rank == 0:
                log.warning(
                    "The stream differs between ranks from batch %d, so each rank keeps all of its own "
                    "samples, and a global batch is up to %d of the loader's batches.",
                    number + 1,
                    place.ranks,
                )
        checksum = zlib.crc32(repr(marks).encode()) if apart else marks[0][1]
        if not apart:
            # More rows than samples means that the first dimension is something else, such as time.
            samples = min(count_rows(batch), loader.batch_size) if loader.batch_size else None
            yield share_of(batch, place.ranks, place.rank, checksum, samples)
            continue
        if None in marks and no_rows is None:
            # A rank whose stream has ended gives empty batches, with the columns of another rank's.
            lent = place.exchange(None if batch is None else take_rows(batch, 0, 0))
            no_rows = next(columns for columns in lent if columns is not None)
        rows = [mark[0] if mark else 0 for mark in marks]
        balance = rows[place.rank] * place.ranks / max(sum(rows), 1)
        yield Share(no_rows if batch is None else batch, balance, checksum)


def _checksum(batch: Any) -> int:
    total = 0

    def add(column: Any) -> None:
        nonlocal total
        if isinstance(column, Tensor):
            values = column.detach().to_dense().cpu().reshape(-1).contiguous()
            total = zlib.crc32(values.view(uint8).numpy().data, total) if len(values) else total
        elif isinstance(column, list) or column.dtype.hasobject:
            total = zlib.crc32(repr(list(column)).encode(), total)
        else:
            total = zlib.crc32(column.tobytes(), total)

    map_columns(batch, add)
    return total
