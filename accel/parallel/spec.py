"""The contract between a model and the engines: all that they may know of its structure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor, nn

from accel.checkpoint.region import Region
from accel.plan.shape import Architecture

Split = Literal["columns", "rows", "columns-gathered", "rows-scattered", "per-head", "vocabulary"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Says how a model may be cut into pipeline stages and split by tensor parallelism.

    Pass it as `accel.prepare(model, spec=...)`, or return it from a `model_spec()` method of the model.
    accel's own models and Transformers' models come with one. Modules go by the names that
    `model.named_modules()` gives, and `*` stands for one part of a name.

    Example:
        ```python
        spec = accel.ModelSpec(
            blocks="layers",
            first_stage=["tokens", "positions"],
            last_stage=["norm", "head"],
            split={
                "layers.*.attention.query": "columns",
                "layers.*.attention.key": "columns",
                "layers.*.attention.value": "columns",
                "layers.*.attention.out": "rows",
                "layers.*.up": "columns",
                "layers.*.down": "rows",
            },
            heads=8,
        )
        engine = accel.prepare(model, spec=spec, tensor_parallel=2, pipeline=2, engine="fsdp")
        ```

    Attributes:
        blocks: The `ModuleList` or `Sequential` of repeated blocks. Each block takes the hidden states as its
            first argument and returns them, alone or first in a tuple. Blocks are what a pipeline deals out,
            fsdp gathers one at a time, and activation checkpointing recomputes. Without it, accel looks for
            repeated modules, and there is no pipeline.
        first_stage: The modules before the blocks, which only the first stage holds.
        last_stage: The modules after the blocks, which only the last stage holds. Every stage holds a copy
            of whatever is in neither list.
        headless: Arguments of `forward` to override on stages before the last, so that it computes no loss
            there: `{"targets": None}` for a model that computes its loss when given targets.
        split: How tensor parallelism splits each module.

            - `"columns"`: each rank computes a share of a linear layer's outputs.
            - `"rows"`: each rank takes its share of the inputs, and the results are summed.
            - `"columns-gathered"`, `"rows-scattered"`: the same, for a layer that must give or take whole
              vectors.
            - `"per-head"`: a module between the two, such as a norm of the queries. Each rank keeps it
              whole, and its gradients are summed.
            - `"vocabulary"`: an embedding table or a vocabulary head, split by token.
        heads: The number of key and value heads, which the number of tensor ranks must divide. Attention
            must take its number of heads from its tensors, as in `view(batch, length, -1, head_size)`.
        initialise: For a model that was built on the meta device, `initialise(name, tensor)` fills one whole
            parameter in place. Its random numbers follow from the seed and the name.
        position_wise: Modules that treat each vector of their input alone, which `tile_linear` may run on a
            few tokens at a time. A module's class may declare the same by `position_wise = True`.
        static_graph: Whether every pass calls the same modules in the same order, and neither reads nor
            changes anything that depends on other samples. Ranks then skip their checks on each other.
        architecture: A transformer's sizes, from which the plan estimates its activations.
        unsupported: For `"pipeline"` or `"tensor_parallel"`, why this model cannot have it.
    """

    blocks: str | None = None
    first_stage: Sequence[str] = ()
    last_stage: Sequence[str] = ()
    headless: Mapping[str, Any] = field(default_factory=dict)
    split: Mapping[str, Split] = field(default_factory=dict)
    heads: int | None = None
    initialise: Callable[[str, Tensor], object] | None = None
    position_wise: Sequence[str] = ()
    static_graph: bool = False
    architecture: Architecture | None = None
    unsupported: Mapping[str, str] = field(default_factory=dict)


@runtime_checkable
class HasSpec(Protocol):
    def model_spec(self) -> ModelSpec: ...


@runtime_checkable
class Builder(Protocol):
    """Makes a model's structure and its weights apart, so that a rank can make its own part alone."""

    def with_seed(self, seed: int) -> "Builder":
        """The same builder, drawing from this seed whatever it does not read from a file."""

    def skeleton(self) -> nn.Module:
        """The model with its parameters on the meta device, and its buffers real."""

    def spec_of(self, skeleton: nn.Module) -> ModelSpec: ...

    def part(self, name: str, region: Region) -> Tensor:
        """The flat values of one region of a parameter, on the host."""
