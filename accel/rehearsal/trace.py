"""The values that a run computed, as summaries. Runs are compared by these, and recordings store them."""

import math
from dataclasses import dataclass, field
from typing import Any

PROJECTIONS = 8
# From the finest to the coarsest.
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
# The prefix of the name of an outermost module's input.
INPUT = "the input of "
KINDS = ("call", "output", "loss", "gradient", "weight gradient", "update")


@dataclass(frozen=True)
class Summary:
    shape: list[int]
    norm: float
    projections: list[float]
    # How many values are infinite, NaN or nearly infinite. The other figures leave them out.
    extreme: int = 0
    # A distance that rounding alone explains.
    noise: float = 0.0

    def distance(self, other: "Summary") -> float:
        """An estimate of the Euclidean distance between the tensors."""
        estimate = math.dist(self.projections, other.projections) / math.sqrt(PROJECTIONS)
        return max(estimate, abs(self.norm - other.norm)) - self.noise - other.noise


@dataclass(frozen=True)
class Value:
    # One of KINDS. A call is one of torch's functions in the user's own code, and an output is a module's.
    kind: str
    # The same for the corresponding values of two runs, even after lines have moved.
    identity: str
    # How many optimizer steps came before it.
    step: int
    # What a report calls it, as in "the output of Net.head".
    name: str
    file: str | None
    line: int | None
    summary: Summary
    # The lowest precision that the run has computed in so far.
    precision: str
    # Whether gradients will flow through it.
    trained: bool = False
    # The numbers, in the trace, of the values that it was computed from, as far as they are known.
    inputs: list[int] = field(default_factory=list)
    # For a module's output: how many modules enclose it, and the number of the first value inside.
    depth: int = 0
    first_inside: int = 0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Value":
        return cls(**{**fields, "summary": Summary(**fields["summary"])})
