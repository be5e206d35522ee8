"""Writing a Hugging Face folder, with one tensor at a time in memory."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch
from torch import Tensor

from accel.errors import ModelError
from accel.models.huggingface.files import INDEX, WEIGHTS

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Adapter(NamedTuple):
    """Low-rank adapters, in peft's terms."""

    # The first and the second matrix of each layer, by its name in Transformers' model.
    matrices: Mapping[str, tuple[Tensor, Tensor]]
    # Those names, or their last parts.
    targets: list[str]
    # Whether the layers store their weights as [in, out].
    transposed: bool


@contextmanager
def staged(out: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder to fill, which then becomes `out`. So `out` appears whole or not at all."""
    out = Path(os.path.abspath(os.path.expanduser(out)))
    staging = out.parent / f".export-{uuid4().hex}"
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(
                f"{out} already holds something, which is never overwritten. Choose another --out."
            )
        staging.mkdir(parents=True)
        yield staging
        staging.replace(out)
    except OSError as error:
        raise ModelError(f"Cannot write {out}: {error}. Free some space, or choose another --out.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


class TensorFile:
    """A safetensors file that grows by one tensor at a time.

    The library's writer takes all of a file's tensors at once, and for most models one file is all of them.
    """

    def __init__(self, scratch: Path) -> None:
        # The header comes first in the file and is known last, so the values wait here.
        self._scratch = scratch
        self._scratch.touch()
        self.header: dict[str, Mapping[str, object]] = {}
        self.size = 0

    def add(self, name: str, tensor: Tensor) -> None:
        with self._scratch.open("ab") as file:
            file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        offsets = [self.size, self.size + tensor.nbytes]
        self.header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        self.size += tensor.nbytes

    def finish(self, path: Path) -> None:
        header = json.dumps({"__metadata__": {"format": "pt"}, **self.header}).encode()
        header += b" " * (-len(header) % 8)  # The values start at a multiple of 8 bytes.
        with path.open("wb") as file, self._scratch.open("rb") as values:
            file.write(len(header).to_bytes(8, "little") + header)
            shutil.copyfileobj(values, file, 2**22)
        self._scratch.unlink()


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    """As one file, or as files of at most `shard_bytes` and their index."""
    shards = [TensorFile(folder / "0")]
    for name, tensor in tensors:
        if shards[-1].header and shards[-1].size + tensor.nbytes > shard_bytes:
            shards.append(TensorFile(folder / str(len(shards))))
        shards[-1].add(name, tensor)
    if len(shards) == 1:
        return shards[0].finish(folder / WEIGHTS)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard.finish(folder / filename)
        weight_map |= dict.fromkeys(shard.header, filename)
    total = sum(shard.size for shard in shards)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(path: Path, value: Mapping[str, object]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", "utf-8")
