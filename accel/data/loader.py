"""Loaders give this rank's samples of each global batch. The last may be short, and empty on some ranks."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, default_collate

from accel.data import sampling, streams
from accel.data.batches import to_device
from accel.data.fetching import Fetcher, Request, Share, Workers, reads_batches
from accel.data.positions import Place, Positions
from accel.errors import DataError, SettingsError

log = logging.getLogger("accel")

# DataLoader's keywords that would choose the samples.
_NOT_OFFERED = ("batch_size", "drop_last", "sampler", "batch_sampler")
# Those that say only how samples are fetched.
_FETCHING = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
)
# The balance of each iteration that is under way, the one that last gave a batch at the end. It is not kept
# by engine, because one loader may feed several, as in a GAN.
_balances: dict[object, float] = {}


def current_balance() -> float:
    """This rank's samples in the batch last handed out, over an even share of that batch."""
    return next(reversed(_balances.values()), 1.0)


@dataclass(frozen=True)
class Context:
    """What a loader knows of its engine."""

    seed: int
    place: Place
    positions: Positions
    # Where batches go; None leaves them on the host.
    device: torch.device | None


class Loader(ABC):
    def __init__(self, dataset: Any, context: Context) -> None:
        self.dataset, self.context = dataset, context

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _shares(self) -> Iterator[Share]: ...

    def __iter__(self) -> Iterator[Any]:
        # A local name, because a module's own are gone when Python closes a generator at its exit.
        iteration, balances, device = object(), _balances, self.context.device
        try:
            for share in self._shares():
                balances.pop(iteration, None)
                balances[iteration] = share.balance
                yield share.batch if device is None else to_device(share.batch, device)
        finally:
            balances.pop(iteration, None)


class DatasetLoader(Loader):
    """accel chooses the order. Iterating gives the rest of the epoch, or all samples if unshuffled."""

    def __init__(
        self,
        dataset: Any,
        batch: int,
        shuffle: bool,
        per_rank: bool,
        options: dict[str, Any],
        context: Context,
    ) -> None:
        super().__init__(dataset, context)
        self.batch_size, self._shuffle, options = batch, shuffle, dict(options)
        # The position is one integer, the samples handed out so far. The engine saves and restores it.
        self._rows, self._slot = ([0], 0)
        if shuffle:
            self._rows, self._slot = context.positions.rows, context.positions.slot_of(dataset)
        collate = options.pop("collate_fn", None) or default_collate
        place = context.place
        fetcher = Fetcher(dataset, collate, context.seed, place.ranks, place.rank, whole=not per_rank)
        self._workers = Workers(fetcher, options)

    @property
    def position(self) -> int:
        return self._rows[self._slot]

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def _shares(self) -> Iterator[Share]:
        size = len(self.dataset)
        epoch, done, order = 0, 0, numpy.arange(size)
        if self._shuffle:
            epoch, done = divmod(self.position, size)
            order = numpy.random.default_rng([self.context.seed, epoch]).permutation(size)
        starts = range(done, size, self.batch_size)
        requests = (Request(epoch, order[start : start + self.batch_size].tolist()) for start in starts)
        for start, share in zip(starts, self._workers.fetch(epoch, requests), strict=True):
            self._rows[self._slot] = epoch * size + min(start + self.batch_size, size)
            yield share


class ScriptLoader(Loader):
    """A `DataLoader` chooses the order. Iterating starts an epoch, or finishes the one in a checkpoint."""

    def __init__(self, loader: DataLoader, dataset: Any, per_rank: bool, context: Context) -> None:
        super().__init__(dataset, context)
        self._loader = loader
        self.batch_size, self.sampler, self.batch_sampler = (
            loader.batch_size,
            loader.sampler,
            loader.batch_sampler,
        )
        # One dataset may have a loader for training and another for evaluation.
        kind = (type(sampling.sample_sampler(loader)), loader.batch_size)
        self._cursor = context.positions.cursor_of(dataset, kind, loader)
        self._workers: Workers | None = None
        # What a subclass does in its own __iter__ is known only by running that.
        if not isinstance(loader.dataset, IterableDataset) and type(loader).__iter__ is DataLoader.__iter__:
            place, batched = context.place, loader.batch_sampler is not None
            fetcher = Fetcher(
                dataset,
                loader.collate_fn,
                context.seed,
                place.ranks,
                place.rank,
                whole=not per_rank,
                batched=batched,
                reads_at_once=batched and reads_batches(dataset),
            )
            self._workers = Workers(fetcher, {name: getattr(loader, name) for name in _FETCHING})
        self._cursor.generators = sampling.generators_of(loader)

    def __len__(self) -> int:
        return len(self._loader)

    def _shares(self) -> Iterator[Share]:
        self._cursor.reader = weakref.ref(self._loader)
        try:
            yield from self._rest_or_next_epoch()
        finally:
            self._cursor.reader = lambda: None

    def _rest_or_next_epoch(self) -> Iterator[Share]:
        cursor = self._cursor
        cursor.generators = sampling.generators_of(self._loader)
        for generator, state in zip(cursor.generators, cursor.saved_generators, strict=False):
            generator.set_state(state)
        skipped = cursor.done if cursor.resumes else 0
        cursor.resumes, cursor.saved_generators = False, []
        if skipped:
            handed_out = yield from self._counted(self._epoch(skipped))
            if handed_out:
                return
        cursor.epoch, cursor.done = cursor.epoch + 1, 0
        yield from self._counted(self._epoch(0))

    def _counted(self, shares: Iterator[Share]) -> Any:
        """Yield the shares, moving the cursor, and return whether there were any."""
        cursor, positions = self._cursor, self.context.positions
        first, trained, evaluated = cursor.done, positions.training_passes, positions.evaluation_passes
        try:
            for share in shares:
                cursor.done, cursor.checksum = cursor.done + 1, share.checksum
                yield share
        except GeneratorExit:
            # An evaluation that stops early has nothing to resume.
            if positions.training_passes == trained and positions.evaluation_passes > evaluated:
                cursor.done = 0
            raise
        handed_out, cursor.done = cursor.done > first, 0
        return handed_out

    def _epoch(self, skipped: int) -> Iterator[Share]:
        loader, cursor, place = self._loader, self._cursor, self.context.place
        # A resumed epoch is drawn again from the state in which it began.
        if not skipped:
            cursor.begin_epoch(place)
        cursor.rewind_generators()
        if self._workers is None:
            return self._after(skipped, streams.shares(loader, self.context.seed, cursor.epoch, place))
        requests = self._after(skipped, sampling.requests(loader, cursor, place, again=bool(skipped)))
        return self._workers.fetch(cursor.epoch, requests)

    def _after(self, skipped: int, batches: Iterator[Any]) -> Iterator[Any]:
        last = next(islice(batches, skipped - 1, None), None) if skipped else None
        if skipped and (last is None or last.checksum != self._cursor.checksum):
            log.warning(
                "The loader's batch %d is not the one that the checkpoint had read, so the rest of this "
                "epoch differs. Keep the data and batch size, and seed the sampler or stream.",
                skipped,
            )
        return batches


def make_loader(
    data: Any,
    batch: int | None,
    shuffle: bool,
    collate_per_rank: bool | None,
    options: dict[str, Any],
    context: Context,
) -> Loader:
    if isinstance(data, DataLoader):
        _check_dataloader(data, batch, shuffle, options)
        if collate_per_rank is None:
            # A script's own code may pad or mix over the whole batch.
            collate_per_rank = data.collate_fn is default_collate and not reads_batches(data.dataset)
        return ScriptLoader(data, data.dataset, collate_per_rank, context)
    if not batch:
        raise SettingsError("The loader needs the global batch. Pass batch=N to it or to accel.prepare.")
    for option in _NOT_OFFERED:
        if option in options:
            raise DataError(
                f"With a dataset the loader takes no {option}: it chooses the rows itself, and drops none. "
                "Pass the global batch as batch=N and shuffle=False to keep the order, or pass a DataLoader."
            )
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, IterableDataset) or (not indexed and isinstance(data, Iterable)):
        stream = data if isinstance(data, IterableDataset) else streams.Stream(data)
        return ScriptLoader(DataLoader(stream, batch, **options), data, False, context)
    if not indexed or not len(data):
        raise DataError("The loader needs a DataLoader, a stream, or a dataset with a length above 0.")
    return DatasetLoader(data, batch, shuffle, collate_per_rank is not False, options, context)


def _check_dataloader(loader: DataLoader, batch: int | None, shuffle: bool, options: dict[str, Any]) -> None:
    sampler = sampling.sample_sampler(loader)
    contrary = list(options)
    if batch not in (None, loader.batch_size):
        contrary.append("batch")
    if not shuffle and isinstance(sampler, RandomSampler):
        contrary.append("shuffle")
    if contrary:
        raise DataError(
            f"A DataLoader keeps its own settings. Set {contrary[0]} there, not in engine.loader."
        )
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise DataError(
            "engine.loader divides each batch among the ranks, and a DistributedSampler would divide the "
            "data again. Replace it with shuffle=True, and make batch_size the global batch."
        )
