"""A shuffled, sharded loader whose position is one integer: the rows handed out so far."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, default_collate

from accel.engines.batches import rank_share, take_rows
from accel.errors import DataError

# DataLoader's keywords that would choose the rows.
_NOT_OFFERED = ("batch_size", "drop_last", "sampler", "batch_sampler")


class Positions:
    """The rows handed out of each shuffled dataset, in order of first use.

    They belong to the dataset, so that a script that makes a loader for each epoch gets a new order for each.
    """

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._datasets: list[Callable[[], Any]] = []

    def slot_of(self, dataset: Any) -> int:
        for slot, known in enumerate(self._datasets):
            if known() is dataset:
                return slot
        try:
            self._datasets.append(weakref.ref(dataset))
        except TypeError:  # Lists take no weak reference.
            self._datasets.append(lambda: dataset)
        self.restore(self.rows)
        return len(self._datasets) - 1

    def restore(self, rows: list[int]) -> None:
        self.rows[:] = rows + [0] * (len(self._datasets) - len(rows))


@dataclass
class _Batches:
    """Makes a batch of each list of row numbers, an empty list included."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, rows: list[int]) -> Any:
        batch = self.collate([self.dataset[row] for row in rows or [0]])
        return batch if rows else take_rows(batch, 0, 0)


@dataclass
class Loader:
    """Iterating gives the rest of the current epoch. The last batch may be short, and empty on some ranks.

    An unshuffled loader, as for evaluation, starts from the first row each time.
    """

    _dataset: Any
    _batch: int
    _seed: int | None
    _ranks_and_rank: tuple[int, int]
    # Shared with the engine, which saves and restores it.
    _positions: list[int]
    _slot: int
    _options: dict[str, Any]

    def __post_init__(self) -> None:
        if not (
            hasattr(self._dataset, "__getitem__") and hasattr(self._dataset, "__len__") and len(self._dataset)
        ):
            raise DataError("The loader needs a dataset with a length above 0 and rows that can be indexed.")
        for option in _NOT_OFFERED:
            if option in self._options:
                raise DataError(
                    f"The loader takes no {option}: it chooses the rows itself, and drops none. "
                    "Pass the global batch as batch=N, and shuffle=False to keep the order."
                )

    @property
    def position(self) -> int:
        return self._positions[self._slot]

    def __len__(self) -> int:
        return -(-len(self._dataset) // self._batch)

    def __iter__(self) -> Iterator[Any]:
        size = len(self._dataset)
        if self._seed is None:
            epoch, done, order = 0, 0, numpy.arange(size)
        else:
            epoch, done = divmod(self.position, size)
            order = numpy.random.default_rng([self._seed, epoch]).permutation(size)
        steps = [order[start : start + self._batch] for start in range(done, size, self._batch)]
        own_rows = [rows[slice(*rank_share(len(rows), *self._ranks_and_rank))].tolist() for rows in steps]
        options = {"generator": torch.Generator().manual_seed((self._seed or 0) + epoch), **self._options}
        batches: Any = _Batches(self._dataset, options.pop("collate_fn", None) or default_collate)
        loaded = DataLoader(batches, batch_size=None, sampler=own_rows, collate_fn=_unchanged, **options)
        for rows, batch in zip(steps, loaded, strict=True):
            done += len(rows)
            self._positions[self._slot] = epoch * size + done
            yield batch


def _unchanged(batch: Any) -> Any:
    return batch
