"""Where a model's first weights come from: a checkpoint, a Hugging Face folder, or the seed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from accel.checkpoint import Checkpoint
from accel.checkpoint.region import Region
from accel.errors import ModelError
from accel.models.huggingface.files import CONFIG, Files
from accel.models.huggingface.tensors import LazyTensor


class Weights(Protocol):
    """Stored tensors, under the names that the model has for them."""

    def provides(self, name: str) -> bool: ...

    def shape(self, name: str) -> Sequence[int]: ...

    def part(self, name: str, region: Region, dtype: torch.dtype) -> Tensor: ...


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._keys: Mapping[str, str] = checkpoint.contents["weights"]

    def provides(self, name: str) -> bool:
        return name in self._keys

    def shape(self, name: str) -> Sequence[int]:
        return self._checkpoint.shape(name)

    def part(self, name: str, region: Region, dtype: torch.dtype) -> Tensor:
        return self._checkpoint.read(self._keys[name], region).to(dtype)


class FolderWeights(ABC):
    """The weights of a Hugging Face model. They are fetched at the first question about any of them."""

    def __init__(self, files: Files) -> None:
        self.files = files

    @abstractmethod
    def _match(self) -> Mapping[str, Sequence[LazyTensor]]:
        """Each of the model's names to its stored tensor, or to all the stored copies of a tied weight."""

    @cached_property
    def _copies(self) -> Mapping[str, Sequence[LazyTensor]]:
        return self._match()

    def provides(self, name: str) -> bool:
        return name in self._copies

    def shape(self, name: str) -> Sequence[int]:
        return self._copies[name][0].shape

    def part(self, name: str, region: Region, dtype: torch.dtype) -> Tensor:
        first, *others = self._copies[name]
        values = first.part(region, dtype)
        if not all(
            one.shape == first.shape and torch.equal(one.part(region, dtype), values) for one in others
        ):
            raise ModelError(
                f"{self.files.name} says tie_word_embeddings, and stores a head that differs from the "
                f"embedding. Set tie_word_embeddings to false in its {CONFIG}."
            )
        return values


class Without:
    """A source, less the weights that must start afresh."""

    def __init__(self, source: Weights, prefixes: tuple[str, ...]) -> None:
        self._source, self._prefixes = source, prefixes

    def provides(self, name: str) -> bool:
        return not name.startswith(self._prefixes) and self._source.provides(name)

    def shape(self, name: str) -> Sequence[int]:
        return self._source.shape(name)

    def part(self, name: str, region: Region, dtype: torch.dtype) -> Tensor:
        return self._source.part(name, region, dtype)


def seed_for(seed: int | None, name: str) -> int:
    """Each parameter has its own random stream, so that a rank can make its weights without the others."""
    return int.from_bytes(hashlib.sha256(f"{seed or 0} {name}".encode()).digest()[:8], "little")
