"""Token ids on disk, memory-mapped: accel's cache, Megatron's .bin and .idx, and flat uint16 .bin."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from accel.errors import DataError
from accel.launchers.data.cache import cached

_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SCAN = 2**22


@dataclass(frozen=True)
class Tokens:
    """A stretch of several arrays laid end to end."""

    arrays: tuple[np.ndarray, ...]
    start: int
    stop: int

    @classmethod
    def join(cls, *arrays: np.ndarray) -> "Tokens":
        return cls(arrays, 0, sum(map(len, arrays)))

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, span: range) -> "Tokens":
        return replace(self, start=self.start + span.start, stop=self.start + span.stop)

    def take(self, places: np.ndarray) -> np.ndarray:
        """The int64 ids at these places, which wrap round at the end of the stretch."""
        places = places % len(self) + self.start
        if len(self.arrays) == 1:
            return self.arrays[0][places].astype(np.int64)
        starts = np.cumsum([0, *map(len, self.arrays)])
        owners, ids = np.searchsorted(starts, places, "right") - 1, np.empty(places.shape, np.int64)
        for owner in np.unique(owners):
            ids[owners == owner] = self.arrays[owner][places[owners == owner] - starts[owner]]
        return ids


def map_file(path: Path, dtype: str) -> np.ndarray:
    if not path.stat().st_size:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


def open_token_file(path: Path) -> tuple[np.ndarray, int]:
    """The ids in a user's .bin file, and the largest of them."""
    try:
        dtype = _dtype(path)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None

    def scan(_: Path) -> dict[str, int]:
        largest = 0
        with open(path, "rb") as file:
            while len(ids := np.fromfile(file, dtype, _SCAN)):
                if ids.min() < 0:
                    raise DataError(f"{path} holds the negative token id {ids.min()}. Make the file again.")
                largest = max(largest, int(ids.max()))
        return {"largest": largest}

    largest = cached([path], ["largest id", dtype], scan)[1]["largest"]
    return map_file(path, dtype), largest


def _dtype(path: Path) -> str:
    index, size = path.with_suffix(".idx"), path.stat().st_size
    if index.exists():
        return _indexed_dtype(index, path, size)
    with open(path, "rb") as file:
        head = file.read(4096)
    if size % 2 or head.startswith((b"PK\x03\x04", b"\x93NUMPY", b"\x1f\x8b\x08")):
        raise DataError(
            f"{path} is not a flat file of uint16 token ids, and has no {index.name} beside it. "
            "Write it with numpy's tofile, or add Megatron's index."
        )
    pairs = np.frombuffer(head, "<u2")
    if (
        len(pairs) >= 64
        and np.count_nonzero(pairs[::2]) * 4 > len(pairs)
        and pairs[1::2].max() < 4 < pairs.max() // 4
    ):
        raise DataError(
            f"{path} seems to hold 32-bit ids. Put Megatron's {index.name} beside it, or write uint16."
        )
    return "<u2"


def _indexed_dtype(index: Path, path: Path, size: int) -> str:
    with open(index, "rb") as file:
        head = file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\xff")
    magic, version, code, sequences, _ = _INDEX_HEADER.unpack(head)
    if magic != _INDEX_MAGIC or version != 1 or code not in _INDEX_DTYPES:
        raise DataError(
            f"{index} is not a version 1 Megatron index of integer tokens. Make it with Megatron's "
            "preprocess_data.py (in older releases, with --dataset-impl mmap)."
        )
    # Each sequence has an int32 length and an int64 offset.
    if index.stat().st_size < _INDEX_HEADER.size + 12 * sequences:
        raise DataError(f"{index} is cut short: it lists {sequences:,} sequences. Copy it again.")
    lengths = map_file(index, "u1")[_INDEX_HEADER.size :][: 4 * sequences].view("<i4")
    expected = int(lengths.sum(dtype=np.int64)) * np.dtype(_INDEX_DTYPES[code]).itemsize
    if expected != size:
        raise DataError(
            f"{path} has {size:,} bytes, but {index.name} describes {expected:,}. Copy both again."
        )
    return _INDEX_DTYPES[code]
