"""The part of a parameter that one rank keeps. The optimizer and checkpoints see only these."""

from dataclasses import dataclass

from torch import Tensor

from accel.checkpoint.region import Region


@dataclass(frozen=True)
class Piece:
    name: str
    whole_shape: tuple[int, ...]
    region: Region
    # The values in force, as a plain tensor: fp32, unless the parameter is frozen.
    master: Tensor
    trainable: bool
    # Of the ranks that keep this region, exactly one saves it and counts it in a norm.
    primary: bool


def flat_part(values: Tensor, dimensions: int) -> Tensor:
    """A run of a parameter's elements, with as many dimensions as it, since optimizers choose by those."""
    return values.view(len(values), *[1] * (dimensions - 1))
