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
