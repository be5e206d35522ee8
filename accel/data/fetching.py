"""Reads and collates this rank's samples of a global batch, each sample under a seed of its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from accel.data.batches import count_rows, rank_share, take_rows
from accel.data.randomness import derive_seed, get_host_state, host_state_kept, same_host_state, seed_host
from accel.errors import DataError

# Indexing these draws nothing, and seeding would take longer than the indexing.
_NEVER_RANDOM = (torch.Tensor, numpy.ndarray, list, tuple, range, TensorDataset)
_CANNOT_DIVIDE = (
    "Such a batch cannot be divided among the ranks. Put the samples in the first dimension or, unless the "
    "data is a stream, pass collate_per_rank=True to engine.loader."
)


class Share(NamedTuple):
    """This rank's part of one global batch."""

    batch: Any
    # Its samples over an even share of the global batch.
    balance: float
    # Tells the global batch from another.
    checksum: int


@dataclass(frozen=True)
class Request:
    """One global batch."""

    epoch: int
    indices: Sequence[Any]
    checksum: int = 0
    # How often the epoch has already had each index.
    repeats: Sequence[int] = field(default_factory=list)


def share_of(batch: Any, ranks: int, rank: int, checksum: int, samples: int | None = None) -> Share:
    """Cut up a whole batch, which was collated from `samples` samples if that is known."""
    if ranks == 1:
        return Share(batch, 1.0, checksum)
    try:
        rows = count_rows(batch)
    except DataError as error:
        raise DataError(f"{error} {_CANNOT_DIVIDE}") from None
    if samples not in (None, rows):
        raise DataError(f"collate_fn made {rows} rows of {samples} samples. {_CANNOT_DIVIDE}")
    start, stop = rank_share(rows, ranks, rank)
    return Share(take_rows(batch, start, stop), (stop - start) * ranks / max(rows, 1), checksum)


@dataclass
class _Requests:
    """A sampler that is given each epoch's requests in turn."""

    epoch: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.epoch)


@dataclass
class Fetcher:
    """A dataset whose indices are requests."""

    dataset: Any
    collate: Callable[[Any], Any]
    seed: int
    ranks: int
    rank: int
    # Whether each rank reads and collates the whole batch before it takes its samples.
    whole: bool = False
    # If not, an index gives a whole batch, as in a DataLoader with batch_size=None.
    batched: bool = True
    # Whether to read through the dataset's `__getitems__`, until that turns out to draw random numbers.
    reads_at_once: bool = False

    def __getitem__(self, request: Request) -> Share:
        count = len(request.indices)
        if self.whole or not self.batched:
            batch = self._collated(request, range(count))
            return share_of(batch, self.ranks, self.rank, request.checksum, count if self.batched else None)
        own = range(*rank_share(count, self.ranks, self.rank))
        # An empty batch still needs its columns.
        batch = self._collated(request, own) if own else take_rows(self._collated(request, range(1)), 0, 0)
        return Share(batch, len(own) * self.ranks / count, request.checksum)

    def _collated(self, request: Request, places: range) -> Any:
        seeds_samples, seeds_collate = _may_draw(self.dataset), self.collate is not default_collate
        with host_state_kept() if seeds_samples or seeds_collate else nullcontext():
            samples = self._read_at_once(request, places) if self.reads_at_once else None
            if samples is None and seeds_samples:
                samples = [self._read_seeded(request, place) for place in places]
            elif samples is None:
                samples = [self.dataset[request.indices[place]] for place in places]
            if seeds_collate:
                seed_host(self._seed_of(request, places[0], "collate"))
            return self.collate(samples if self.batched else samples[0])

    def _read_seeded(self, request: Request, place: int) -> Any:
        seed_host(self._seed_of(request, place, "sample"))
        return self.dataset[request.indices[place]]

    def _read_at_once(self, request: Request, places: range) -> Any:
        """A dataset's transform may pad over the batch. None if it draws, and so needs a seed a sample."""
        seed_host(self._seed_of(request, places[0], "sample"))
        before = get_host_state()
        samples = self.dataset.__getitems__([request.indices[place] for place in places])
        if same_host_state(before, get_host_state()) or not isinstance(samples, list):
            return samples
        self.reads_at_once = False
        return None

    def _seed_of(self, request: Request, place: int, purpose: str) -> int:
        repeat = request.repeats[place] if request.repeats else 0
        return derive_seed(self.seed, request.epoch, plain_index(request.indices[place]), repeat, purpose)


class Workers:
    """Runs a fetcher, in this process or in a `DataLoader`'s workers."""

    def __init__(self, fetcher: Fetcher, options: dict[str, Any]) -> None:
        """`options` are DataLoader's: workers, pinning and the like."""
        # A generator of its own keeps the DataLoader from drawing from the script's.
        self._fetcher, self._requests, self._generator = fetcher, _Requests(), torch.Generator()
        options = {"generator": self._generator, **options}
        if start_worker := options.get("worker_init_fn"):
            options["worker_init_fn"] = partial(_with_own_dataset, start_worker)
        dataset: Any = fetcher
        self._loader = DataLoader(dataset, None, sampler=self._requests, collate_fn=_unchanged, **options)

    def fetch(self, epoch: int, requests: Iterable[Request]) -> Iterator[Share]:
        fetcher = self._fetcher
        if not self._loader.num_workers and not self._loader.pin_memory:
            return map(fetcher.__getitem__, requests)
        # A dataset may seed a generator of its own from its worker's seed.
        self._generator.manual_seed(derive_seed(fetcher.seed, epoch, fetcher.rank))
        self._requests.epoch = requests
        return iter(self._loader)


def reads_batches(dataset: Any) -> bool:
    """Whether a `DataLoader` would have the dataset read a batch in one call."""
    if type(dataset) is Subset:
        return reads_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def plain_index(index: Any) -> Any:
    return index.tolist() if isinstance(index, (torch.Tensor, numpy.ndarray, numpy.generic)) else index


def _may_draw(dataset: Any) -> bool:
    return _may_draw(dataset.dataset) if type(dataset) is Subset else type(dataset) not in _NEVER_RANDOM


def _with_own_dataset(start_worker: Callable[[int], None], worker: int) -> None:
    """A script's `worker_init_fn` looks for its own dataset in the worker's information."""
    information: Any = get_worker_info()
    object.__setattr__(information, "dataset", information.dataset.dataset)
    start_worker(worker)


def _unchanged(share: Any) -> Any:
    return share
