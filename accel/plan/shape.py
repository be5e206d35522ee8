"""A model's sizes as plain data, which is all that the planner knows of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """The sizes of one of accel's own transformers."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocab: int
    seq_len: int
    gated_mlp: bool
    dropout: float
    # Whether the loss is over the vocabulary, and whether that head shares the embedding's matrix.
    vocabulary_head: bool
    tied: bool
    block_parameters: int
    embedding_parameters: int
    # Everything after the last block, without a tied matrix.
    head_parameters: int


@dataclass(frozen=True)
class Section:
    """A number of parameters, and how many of them tensor parallelism divides among its ranks."""

    parameters: int = 0
    split: int = 0


@dataclass(frozen=True)
class Parts:
    """How a model divides among pipeline stages and tensor ranks, as its `ModelSpec` declares."""

    blocks: tuple[Section, ...] = ()
    first_stage: Section = Section()
    last_stage: Section = Section()
    # Held by the first and the last stage, and counted in neither's own section.
    tied: Section = Section()
    every_stage: Section = Section()
    # What the number of tensor ranks must divide, each with its wording: (3, "3 key and value heads").
    tensor_divides: tuple[tuple[int, str], ...] = ()
    # Why the model cannot be cut that way, with the fix; None where it can.
    no_pipeline: str | None = None
    no_tensor_parallel: str | None = None


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    trainable: int
    largest_tensor: int
    # Without it, the memory estimate leaves out activations.
    architecture: Architecture | None = None
    # For each number format, how many frozen parameters would stay in half precision under it.
    frozen_halves: tuple[tuple[str, int], ...] = ()
    parts: Parts = Parts()
    # Whether every pass uses every parameter, whatever the batch holds.
    static_graph: bool = False
