"""The host's three global random generators: torch's, NumPy's and Python's."""

import ctypes
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

HostState = tuple[Any, Any, Any]

# 624 words, and the position in them.
_TWISTER_BYTES = 625 * 4
_last_numpy_state: tuple[bytes | None, Any] = None, None


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    # Each gets another number, because they are all Mersenne twisters.
    numpy.random.seed((seed + 1) % 2**32)
    random.seed(seed + 2)


def get_host_state() -> HostState:
    return torch.get_rng_state(), _numpy_state(), random.getstate()


def set_host_state(state: HostState) -> None:
    torch.set_rng_state(state[0])
    numpy.random.set_state(state[1])
    random.setstate(state[2])


def _numpy_state() -> Any:
    """NumPy takes 0.15 ms to copy its state, so the last copy serves until the generator's memory changes."""
    global _last_numpy_state
    generator = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    is_twister = type(generator) is numpy.random.MT19937
    memory = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES) if is_twister else None
    last_memory, state = _last_numpy_state
    # A spare normal deviate is kept outside that memory.
    if memory is None or memory != last_memory or state["has_gauss"]:
        state = numpy.random.get_state(legacy=False)
        for part in (state, state["state"]):
            # NumPy takes a list back faster than an array, and lists can be compared.
            part.update({name: one.tolist() for name, one in part.items() if type(one) is numpy.ndarray})
        _last_numpy_state = memory, state
    return state


def same_host_state(one: HostState, other: HostState) -> bool:
    return torch.equal(one[0], other[0]) and one[1:] == other[1:]


@contextmanager
def host_state_kept() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the script's own streams go on untouched."""
    state = get_host_state()
    try:
        yield
    finally:
        set_host_state(state)
