"""Where a model's first weights come from: a checkpoint, a Hugging Face model, or the seed."""

import hashlib
import math
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from accel.checkpoint import Checkpoint
from accel.errors import ModelError
from accel.models.config import ModelConfig
from accel.models.huggingface.reading import Pretrained
from accel.models.lora import DOWN, UP

PROMPT = "embedding.prompt.vectors"
_DEVIATION = 0.02


class Weights(Protocol):
    """Stored weights, under our parameter names."""

    def provides(self, name: str) -> bool: ...

    def weight(self, name: str) -> Tensor: ...


class Saved:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._names = set(checkpoint.names)

    def provides(self, name: str) -> bool:
        return name in self._names

    def weight(self, name: str) -> Tensor:
        return self._checkpoint.weight(name)


class Without:
    """A source, less the weights that must start afresh."""

    def __init__(self, source: Weights, prefixes: tuple[str, ...]) -> None:
        self._source, self._prefixes = source, prefixes

    def provides(self, name: str) -> bool:
        return not name.startswith(self._prefixes) and self._source.provides(name)

    def weight(self, name: str) -> Tensor:
        return self._source.weight(name)


def reopen(origin: str) -> Weights:
    """One of `ModelConfig.origins`."""
    if Path(origin).is_absolute() and not Path(origin).is_dir():
        raise ModelError(
            f"This soft prompt or adapter was trained on the model in {origin}, which is gone. Put it back."
        )
    if Path(origin, "manifest.json").is_file():
        return Saved(Checkpoint(origin))
    return Pretrained(origin)


def initial_weight(config: ModelConfig, name: str, shape: torch.Size) -> Tensor:
    """A function of the seed and the name, so that a rank can make its own part alone."""
    # Not torch.empty or torch.randn, whose results DeepSpeed's zero.Init casts to half precision.
    options: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    if UP in name:
        return torch.zeros(shape, **options)
    if len(shape) == 1:
        return torch.full(shape, 0 if name.endswith("bias") else 1, **options)
    digest = hashlib.sha256(f"{config.seed or 0} {name}".encode()).digest()
    generator = torch.Generator("cpu").manual_seed(int.from_bytes(digest[:8], "little"))
    if name == PROMPT:
        return torch.rand(shape, generator=generator, **options) - 0.5
    if DOWN in name:  # As peft draws it.
        return (2 * torch.rand(shape, generator=generator, **options) - 1) / math.sqrt(shape[1])
    # With no norm after the sum, the residual stream would grow with each layer that adds to it.
    accumulates = config.family != "bert" and name.endswith(("attention.out.weight", "mlp.down.weight"))
    deviation = _DEVIATION / math.sqrt(2 * config.layers) if accumulates else _DEVIATION
    return torch.normal(0, deviation, shape, generator=generator, **options)
