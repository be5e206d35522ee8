"""Low-rank adapters, which peft puts around every linear layer of the blocks."""

import math
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor, nn

from accel.errors import ModelError, import_extra

# What peft adds to a layer's name.
DOWN, UP, _BASE = ".lora_A.default.", ".lora_B.default.", ".base_layer."
_TARGETS = r"blocks\.\d+\.(attention\.(qkv|out)|mlp\.(gate|up|down))"


class Adapted(Protocol):
    """The config of a model that may have adapters."""

    @property
    def lora(self) -> int: ...

    @property
    def lora_alpha(self) -> float: ...


def load_peft() -> ModuleType:
    return import_extra("peft", "lora", "--lora")


def add_adapters(
    model: nn.Module, config: Adapted, targets: str | list[str] = _TARGETS, transposed: bool = False
) -> None:
    """`targets` is the layers' names, or a pattern. `transposed` layers store their weights as [in, out]."""
    peft = load_peft()
    settings = peft.LoraConfig(
        r=config.lora, lora_alpha=config.lora_alpha, target_modules=targets, fan_in_fan_out=transposed
    )
    peft.inject_adapter_in_model(settings, model)


def rank_and_alpha(old: Adapted, rank: int, alpha: float | None) -> tuple[int, float]:
    """Those of a model that starts from `old`, whose adapters, if it has any, must stay as they are."""
    if not old.lora:
        return rank, alpha or 2 * rank
    if (rank or old.lora, alpha or old.lora_alpha) != (old.lora, old.lora_alpha):
        raise ModelError(
            f"The model already has adapters of rank {old.lora} and alpha {old.lora_alpha:g}. Drop --lora "
            "and --lora-alpha to train those, or start from its `accel export --merge`."
        )
    return old.lora, old.lora_alpha


def is_adapter(name: str) -> bool:
    return DOWN in name or UP in name


def base_name(name: str) -> str:
    """The name that a frozen parameter has in the model without adapters."""
    return name.replace(_BASE, ".")


def initial_adapter(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """The same distribution as peft's: the product of the two matrices starts at zero."""
    if UP in name:
        return torch.zeros(shape, dtype=torch.float32, device="cpu")
    uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    return (2 * uniform - 1) / math.sqrt(shape[1])


def merged(
    config: Adapted, names: Iterable[str], weight: Callable[[str], Tensor], transposed: Container[str] = ()
) -> Callable[[str], Tensor]:
    """From the adapted model's weights, those of a plain model that computes the same.

    The layers named in `transposed` store their weights as [in, out].
    """
    adapted = {base_name(name): name for name in names if _BASE in name}

    def plain(name: str) -> Tensor:
        own = adapted.get(name, name)
        if not own.endswith(f"{_BASE}weight"):
            return weight(own)
        up, down = (weight(own.replace(_BASE, part)) for part in (UP, DOWN))
        left, right = (down.t(), up.t()) if name.removesuffix(".weight") in transposed else (up, down)
        return weight(own).addmm(left, right, alpha=config.lora_alpha / config.lora)

    return plain
