"""The global batches of a script's own sampler, alike on every rank and again after a resume."""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from accel.data.fetching import Request, plain_index
from accel.data.positions import Cursor, Place
from accel.data.randomness import get_host_state, host_state_kept, same_host_state, set_host_state
from accel.errors import DataError

# These have drawn all that they take from the global generators by their first index.
_DRAW_AT_ONCE = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def index_sampler(loader: DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sample_sampler(loader: DataLoader) -> Any:
    """The sampler of single indices, even inside a batch sampler."""
    sampler = index_sampler(loader)
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def generators_of(loader: DataLoader) -> list[torch.Generator]:
    owners = (loader, index_sampler(loader), sample_sampler(loader))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())


def requests(loader: DataLoader, cursor: Cursor, place: Place, again: bool) -> Iterator[Request]:
    """One epoch, in the order that `loader` gives the first rank. With `again`, the cursor's epoch."""
    sampler = sample_sampler(loader)
    never_repeats = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) <= len(sampler.data_source)  # type: ignore[arg-type]
    )
    seen: Counter[str] = Counter()
    for number, drawn in enumerate(_draw(loader, cursor, again)):
        indices = [drawn] if loader.batch_sampler is None else list(drawn)
        checksum = zlib.crc32(
            repr([one if type(one) is int else plain_index(one) for one in indices]).encode()
        )
        if number == 0 and len(set(place.exchange(checksum))) > 1:
            raise DataError(
                f"The DataLoader's {type(sampler).__name__} gives each rank other samples. engine.loader "
                "divides each batch among the ranks, so seed the sampler alike on all, and do not shard it."
            )
        repeats = []
        for key in () if never_repeats else (repr(plain_index(index)) for index in indices):
            repeats.append(seen[key])
            seen[key] += 1
        yield Request(cursor.epoch, indices, checksum, repeats)


def _draw(loader: DataLoader, cursor: Cursor, again: bool) -> Iterator[Any]:
    own, start = get_host_state(), cursor.start[0]
    with host_state_kept():
        set_host_state(start)
        batches = iter(index_sampler(loader))
        # A DataLoader draws its workers' seed here. The same draw keeps the order that of a plain loop.
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        batch = next(batches, None)
        state = get_host_state()
    sampler = sample_sampler(loader)
    has_generator = getattr(sampler, "generator", None) is not None
    cursor.uses_host_state = type(sampler) is not SequentialSampler and not has_generator
    # The script's own stream moves on as in a plain loop, unless this rank seeded it otherwise.
    if not again and same_host_state(own, start):
        set_host_state(state)
    while batch is not None:
        yield batch
        if type(sampler) in _DRAW_AT_ONCE:
            batch = next(batches, None)
            continue
        with host_state_kept():
            set_host_state(state)
            batch = next(batches, None)
            state = get_host_state()
