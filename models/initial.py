"""The values that the weights of accel's own families start from."""

import math

import torch
from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.families import family_of
from accel.models.weights import seed_for

PROMPT = "embedding.prompt.vectors"
_DEVIATION = 0.02
_RESIDUAL_WRITERS = ("attention.out.weight", "mlp.down.weight")


def initial_weight(config: ModelConfig, name: str, shape: torch.Size) -> Tensor:
    """A function of the seed and the name, so that a rank can make its own part alone."""
    # Not torch.empty or torch.randn, whose results DeepSpeed's zero.Init casts to half precision.
    if len(shape) == 1:
        return torch.full(shape, 0 if name.endswith("bias") else 1, dtype=torch.float32, device="cpu")
    generator = torch.Generator("cpu").manual_seed(seed_for(config.seed, name))
    if name == PROMPT:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    # With no norm after the sum, the residual stream would grow with each layer that adds to it.
    accumulates = family_of(config.family).norm_first and name.endswith(_RESIDUAL_WRITERS)
    deviation = _DEVIATION / math.sqrt(2 * config.layers) if accumulates else _DEVIATION
    return torch.normal(0, deviation, shape, generator=generator, dtype=torch.float32, device="cpu")
