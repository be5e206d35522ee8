"""The host's three global random generators: torch's, NumPy's and Python's."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

HostState = tuple[Any, Any, Any]


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    # Each gets another number, because they are all Mersenne twisters.
    numpy.random.seed((seed + 1) % 2**32)
    random.seed(seed + 2)


def get_host_state() -> HostState:
    return torch.get_rng_state(), numpy.random.get_state(legacy=False), random.getstate()


def set_host_state(state: HostState) -> None:
    torch.set_rng_state(state[0])
    numpy.random.set_state(state[1])
    random.setstate(state[2])


def same_host_state(one: HostState, other: HostState) -> bool:
    with numpy.printoptions(threshold=2**20):
        return torch.equal(one[0], other[0]) and repr(one[1:]) == repr(other[1:])


@contextmanager
def host_state_kept() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the script's own streams go on untouched."""
    state = get_host_state()
    try:
        yield
    finally:
        set_host_state(state)
