"""The mesh of ranks, data × pipeline × tensor, and which rank holds what."""

from typing import NamedTuple

from accel.errors import SettingsError
from accel.plan.shape import Architecture

# A longer drawing shows its first and last rows.
_DRAWN_ROWS = 8

# Micro-batches per stage in one round of the pipeline's schedule. torch keeps a receive buffer for each
# micro-batch of a round, so a longer round costs memory, and a shorter one leaves stages idle.
PIPELINE_ROUND = 8


class MeshShape(NamedTuple):
    """The size of each axis. Ranks are numbered along the last axis first, so tensor ranks are neighbours."""

    pipeline: int = 1
    replicas: int = 1
    shards: int = 1
    tensor: int = 1

    @property
    def data_parallel(self) -> int:
        """How many ranks share a batch's samples."""
        return self.replicas * self.shards

    @property
    def model_parallel(self) -> int:
        """How many ranks work on the same samples."""
        return self.pipeline * self.tensor

    @property
    def data_leaders(self) -> range:
        """One rank for each share of a batch, in the order of the shares."""
        return range(0, self.data_parallel * self.tensor, self.tensor)

    def data_rank(self, rank: int) -> int:
        return rank // self.tensor % self.data_parallel

    def stage(self, rank: int) -> int:
        return rank // (self.tensor * self.data_parallel)


def pipeline_rounds(micro_batches: int, stages: int) -> int:
    """How many times a pipeline fills and drains in a step."""
    return -(-micro_batches // (PIPELINE_ROUND * stages))


def stage_blocks(architecture: Architecture, stages: int) -> list[range]:
    """The blocks of each stage. The head's work counts towards the last, and every stage has a block."""
    layers = architecture.layers
    if not 1 <= stages <= layers:
        raise SettingsError(f"{layers} layers cannot fill {stages} stages. Use --pipeline {layers} or fewer.")
    # Multiplications per token. The embedding is a look-up and costs none.
    block = architecture.block_parameters + 2 * architecture.seq_len * architecture.hidden
    head = architecture.vocab * architecture.hidden if architecture.vocabulary_head else 0
    counts = [layers]
    if stages > 1:

        def slowest(last: int) -> tuple[int, int]:
            return max(last * block + head, -(-(layers - last) // (stages - 1)) * block), -last

        last = min(range(1, -(-layers // stages) + 1), key=slowest)
        each, spare = divmod(layers - last, stages - 1)
        # Spare blocks go late: early stages hold the embedding and the most micro-batches.
        counts = [each] * (stages - 1 - spare) + [each + 1] * spare + [last]
    ranges, start = [], 0
    for count in counts:
        ranges.append(range(start, start + count))
        start += count
    return ranges


def tensor_sizes(architecture: Architecture, local_size: int) -> list[int]:
    """The tensor-parallel sizes that split the model evenly and stay inside a node."""
    return [
        size
        for size in range(1, min(architecture.kv_heads, local_size) + 1)
        if not (architecture.kv_heads % size or architecture.mlp % size or local_size % size)
    ]


def meshes(architecture: Architecture, world_size: int, local_size: int) -> list[tuple[int, int]]:
    """Every (pipeline, tensor) that can work on these ranks."""
    return [
        (stages, size)
        for size in tensor_sizes(architecture, local_size)
        for stages in range(1, min(architecture.layers, world_size // size) + 1)
        if world_size % (stages * size) == 0
    ]


def draw(architecture: Architecture, data: int, pipeline: int, tensor: int) -> list[str]:
    """One line per stage, with its ranks in each copy of the model. Tensor ranks are neighbours."""

    def ranks(copy: int, stage: int) -> str:
        first = (copy * pipeline + stage) * tensor
        return "[" + _span(range(first, first + tensor)) + "]"

    copies = list(range(data)) if data <= 4 else [0, 1, -1, data - 1]
    rows = [["", "holds", *("..." if copy < 0 else f"copy {copy}" for copy in copies)]]
    for stage, blocks in enumerate(stage_blocks(architecture, pipeline)):
        parts = ["embedding"] * (stage == 0) + [f"block{'s' * (len(blocks) > 1)} {_span(blocks)}"]
        parts += ["head"] * (stage == pipeline - 1)
        rows.append(
            [
                f"stage {stage}",
                " + ".join(parts),
                *("" if copy < 0 else ranks(copy, stage) for copy in copies),
            ]
        )
    if pipeline > _DRAWN_ROWS:
        rows[_DRAWN_ROWS - 2 : -2] = [["...", *[""] * (len(copies) + 1)]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    split = f"; the ranks in brackets each hold 1/{tensor} of their stage's matrices" if tensor > 1 else ""
    return [
        f"ranks: {data} data × {pipeline} pipeline × {tensor} tensor{split}",
        *(f"  {line}" for line in lines),
    ]


def _span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"
