"""Low-rank adapters, which peft puts around every linear layer of the blocks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from accel.errors import import_extra
from accel.models.config import ModelConfig

# What peft adds to a layer's name.
DOWN, UP, _BASE = ".lora_A.default.", ".lora_B.default.", ".base_layer."
_TARGETS = r"blocks\.\d+\.(attention\.(qkv|out)|mlp\.(gate|up|down))"


def load_peft() -> Any:
    return import_extra("peft", "lora", "--lora")


def add_adapters(model: nn.Module, config: ModelConfig) -> None:
    peft = load_peft()
    settings = peft.LoraConfig(r=config.lora, lora_alpha=config.lora_alpha, target_modules=_TARGETS)
    peft.inject_adapter_in_model(settings, model)


def is_adapter(name: str) -> bool:
    return DOWN in name or UP in name


def base_name(name: str) -> str:
    """The name that a frozen parameter has in the model without adapters."""
    return name.replace(_BASE, ".")


def merged(config: ModelConfig, names: list[str], weight: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """From the adapted model's weights, those of a plain model that computes the same."""
    adapted = {base_name(name): name for name in names if _BASE in name}

    def plain(name: str) -> Tensor:
        own = adapted.get(name, name)
        if not own.endswith(f"{_BASE}weight"):
            return weight(own)
        up, down = (weight(own.replace(_BASE, part)) for part in (UP, DOWN))
        return weight(own).addmm(up, down, alpha=config.lora_alpha / config.lora)

    return plain
