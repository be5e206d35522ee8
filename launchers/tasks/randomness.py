"""Random numbers as pure functions of their coordinates, so any row can be made without those before it."""

import math
import zlib

import numpy as np


def random_bits(seed: int, purpose: str, *coordinates: np.ndarray) -> np.ndarray:
    """64 bits for each point of the broadcast coordinates."""
    state = _mix(np.array([seed % 2**64], np.uint64)) ^ np.uint64(zlib.crc32(purpose.encode()))
    for coordinate in coordinates:
        state = _mix(_mix(state) ^ coordinate.astype(np.uint64))
    return state


def uniform(seed: int, purpose: str, *coordinates: np.ndarray) -> np.ndarray:
    return (random_bits(seed, purpose, *coordinates) >> np.uint64(11)) / 2.0**53


def below(limit: int, seed: int, purpose: str, *coordinates: np.ndarray) -> np.ndarray:
    return (random_bits(seed, purpose, *coordinates) % np.uint64(limit)).astype(np.int64)


def shuffled(rows: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Which of `size` items each row of an endless stream is: all of them once per epoch, in a new order.

    A Feistel network permutes the smallest square that holds the items, and is applied again to whatever
    lands outside them. No table of `size` entries is ever built.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    keys = random_bits(seed, "order", np.arange(6)[:, None], rows // size)
    items, outside = (rows % size).astype(np.uint64), np.ones(len(rows), bool)
    while outside.any():
        left, right = np.divmod(items[outside], side)
        for key in keys[:, outside]:
            left, right = right, (left + _mix(key ^ right) % side) % side
        items[outside] = left * side + right
        outside = items >= size
    return items.astype(np.int64)


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
