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
class ModelShape:
    parameters: int
    trainable: int
    largest_tensor: int
    # None for a user's own model, which can be neither pipelined nor split, and has no activation estimate.
    architecture: Architecture | None = None
    # For each number format, how many frozen parameters would stay in half precision under it.
    frozen_halves: tuple[tuple[str, int], ...] = ()
