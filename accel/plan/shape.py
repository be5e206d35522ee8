"""A model's sizes as plain data, which is all that the planner knows of a model."""

from dataclasses import dataclass

# The share of tokens that masked language modelling predicts.
MASKED_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A transformer's sizes and structure, from which the plan estimates its activations."""

    # Only a label: the estimate goes by the other fields.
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
    # The width of one head, where that is not hidden ÷ heads.
    head_size: int | None = None
    rotary: bool = False
    # Whether queries and keys pass through a norm of their own.
    query_key_norm: bool = False
    # Whether attention and the MLP read the same input, side by side.
    parallel_residual: bool = False
    # Whether the head predicts only the masked tokens, after a dense layer, and norms follow the layers.
    bidirectional: bool = False
    # Whether a backend's "transformer_block" kernel can run a whole block.
    block_kernel: bool = False
    # False for another library's model. Without `fuse` it has no kernel of accel's and holds whole logits,
    # and under tensor parallelism it always gathers them.
    own_layers: bool = True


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


NO_MODEL = ModelShape(parameters=0, trainable=0, largest_tensor=0)
