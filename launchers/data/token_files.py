"""Token ids on disk: accel's cache, Megatron's .bin and .idx, llm.c's .bin, and flat .bin."""

import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from accel.errors import DataError
from accel.launchers.data.cache import cached, content_digest

_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic and version
_SCAN = 2**22
_SAMPLE_BYTES = 2**16


class TokenFile:
    """A user's file of ids. It is opened for each read and never mapped, since it may change under a run."""

    def __init__(self, path: Path, token_type: str | None) -> None:
        self.path = path
        try:
            status = path.stat()
            self.dtype, self.offset = _layout(path, token_type)
        except OSError as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
            ) from None
        self._width = np.dtype(self.dtype).itemsize
        self._size, self._modified = status.st_size, status.st_mtime_ns
        self.digest = content_digest(path)
        # The same bytes read as another type are other data.
        is_usual = path.with_suffix(".idx").exists() or (self.dtype, self.offset) == ("<u2", 0)
        self.identity = self.digest if is_usual else f"{self.digest} {self.dtype}"

    def __len__(self) -> int:
        return (self._size - self.offset) // self._width

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        """One read for each stretch of consecutive positions."""
        flat = positions.ravel()
        firsts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
        stretches = zip(flat[firsts].tolist(), np.diff(firsts, append=len(flat)).tolist(), strict=True)
        pieces = []
        try:
            with open(self.path, "rb", buffering=0) as file:
                for start, count in stretches:
                    file.seek(self.offset + start * self._width)
                    pieces.append(file.read(count * self._width))
                status = os.fstat(file.fileno())
        except OSError as error:
            raise self._lost(f"can no longer be read ({error.strerror})") from None
        if (status.st_size, status.st_mtime_ns) != (self._size, self._modified):
            if status.st_size != self._size or content_digest(self.path) != self.digest:
                raise self._lost("has changed since the run began")
            self._modified = status.st_mtime_ns  # It was only touched.
        return np.frombuffer(b"".join(pieces), self.dtype).reshape(positions.shape)

    def largest(self) -> int:
        largest = 0
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            while len(ids := np.fromfile(file, self.dtype, _SCAN)):
                if ids.min() < 0:
                    raise DataError(
                        f"{self.path} holds the negative token id {ids.min()}. Make the file again."
                    )
                largest = max(largest, int(ids.max()))
        return largest

    def _lost(self, how: str) -> DataError:
        return DataError(f"{self.path} {how}. The checkpoints are intact: put the file back, and --resume.")


@dataclass(frozen=True)
class Tokens:
    """A stretch of several arrays laid end to end."""

    arrays: tuple[np.ndarray | TokenFile, ...]
    start: int
    stop: int

    @classmethod
    def join(cls, *arrays: np.ndarray | TokenFile) -> "Tokens":
        return cls(arrays, 0, sum(map(len, arrays)))

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, span: range) -> "Tokens":
        return replace(self, start=self.start + span.start, stop=self.start + span.stop)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """The int64 ids at these positions, which wrap round at the end of the stretch."""
        positions = positions % len(self) + self.start
        if len(self.arrays) == 1:
            return self.arrays[0][positions].astype(np.int64)
        starts = np.cumsum([0, *map(len, self.arrays)])
        owners, ids = np.searchsorted(starts, positions, "right") - 1, np.empty(positions.shape, np.int64)
        for owner in np.unique(owners):
            ids[owners == owner] = self.arrays[owner][positions[owners == owner] - starts[owner]]
        return ids


def open_token_files(paths: list[Path], token_type: str | None) -> tuple[list[TokenFile], list[int]]:
    """A user's .bin files, and the largest id in each."""
    files = [TokenFile(path, token_type) for path in paths]
    recipe = ["largest ids", [(file.dtype, file.offset) for file in files]]
    return files, cached(paths, recipe, lambda _: {"ids": [file.largest() for file in files]})[1]["ids"]


def _layout(path: Path, token_type: str | None) -> tuple[str, int]:
    """The ids' type, and the bytes before them. An index or a header wins over --token-type."""
    index, size = path.with_suffix(".idx"), path.stat().st_size
    if index.exists():
        return _indexed_dtype(index, path, size), 0
    with open(path, "rb") as file:
        head = file.read(_SAMPLE_BYTES)
    magic, version, count = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if dtype := _LLMC_DTYPES.get((magic, version)):
        if size != _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise DataError(f"{path} has {size:,} bytes, but its header lists {count:,} ids. Copy it again.")
        return dtype, _LLMC_HEADER_BYTES
    flat = np.dtype(token_type or "uint16").newbyteorder("<")
    if size % flat.itemsize or head.startswith((b"PK\x03\x04", b"\x93NUMPY", b"\x1f\x8b\x08")):
        raise DataError(
            f"{path} is not a flat file of {flat.name} token ids, and has no {index.name} beside it. Name "
            "its type with --token-type, write it with numpy's tofile, or add Megatron's index."
        )
    if token_type is None and (likely := _likelier_type(head, size)):
        raise DataError(
            f"{path} seems to hold {8 * np.dtype(likely).itemsize}-bit ids, not the usual uint16. "
            f"Name its type with --token-type {likely}, or with --token-type uint16 if that is right."
        )
    return flat.str, 0


def _likelier_type(head: bytes, size: int) -> str | None:
    """The type that these first bytes suggest, where that is not uint16."""
    pairs = np.frombuffer(head, "<u2")
    if len(pairs) < 16 or not pairs.any():
        return None
    if size % 8 == 0 and not pairs[2::4].any() and not pairs[3::4].any() and pairs[1::4].max() < 16:
        return "int64"
    low, high = pairs[::2], pairs[1::2]
    if size % 4 == 0 and (
        not high.any() or (len(pairs) >= 64 and high.max() < 16 and np.mean(low >= 16) > 0.25)
    ):
        return "int32"
    # The low and high bytes of 16-bit ids have different histograms. With 8-bit ids the two are alike.
    even, odd = (np.bincount(side, minlength=256) / len(pairs) for side in (pairs & 255, pairs >> 8))
    is_ascii = not (pairs & 0x8080).any() and np.count_nonzero(odd) >= 8 and len(np.unique(pairs)) >= 16
    alike = len(pairs) >= 1024 and np.abs(even - odd).sum() < 0.3 and np.abs(even - 1 / 256).sum() > 0.6
    return "uint8" if is_ascii or (alike and odd[0] < 0.5) else None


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
    lengths = np.memmap(index, "u1", "r")[_INDEX_HEADER.size :][: 4 * sequences].view("<i4")
    expected = int(lengths.sum(dtype=np.int64)) * np.dtype(_INDEX_DTYPES[code]).itemsize
    if expected != size:
        raise DataError(
            f"{path} has {size:,} bytes, but {index.name} describes {expected:,}. Copy both again."
        )
    return _INDEX_DTYPES[code]
