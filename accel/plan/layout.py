"""The mesh of ranks, pipeline × replicas × shards × tensor, and which rank holds what."""

import math
from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from accel.errors import SettingsError
from accel.plan.engines import ENGINES
from accel.plan.settings import ParallelSettings
from accel.plan.shape import ModelShape, Parts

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
    def is_split(self) -> bool:
        """Whether pipeline or tensor parallelism splits the model."""
        return self.model_parallel > 1

    @property
    def data_leaders(self) -> range:
        """One rank for each share of a batch, in the order of the shares."""
        return range(0, self.data_parallel * self.tensor, self.tensor)

    def __str__(self) -> str:
        replicas = "1 replica" if self.replicas == 1 else f"{self.replicas} replicas"
        shards = "1 shard" if self.shards == 1 else f"{self.shards} shards"
        return f"{self.pipeline} pipeline × {replicas} × {shards} × {self.tensor} tensor"

    def data_rank(self, rank: int) -> int:
        return rank // self.tensor % self.data_parallel

    def stage(self, rank: int) -> int:
        return rank // (self.tensor * self.data_parallel)


def mesh_of(settings: ParallelSettings, world_size: int) -> MeshShape:
    """The mesh of these settings. DeepSpeed partitions over the replicas by itself, so it has one shard."""
    data_parallel = world_size // (settings.pipeline * settings.tensor_parallel)
    engine, shards = ENGINES.get(settings.engine), 1
    if engine and engine.takes_shards:
        shards = settings.shards or data_parallel
    # Shards that do not divide the ranks are refused later, by a message that needs the mesh.
    shards = math.gcd(shards, data_parallel)
    return MeshShape(settings.pipeline, data_parallel // shards, shards, settings.tensor_parallel)


def pipeline_rounds(micro_batches: int, stages: int) -> int:
    """How many times a pipeline fills and drains in a step."""
    return -(-micro_batches // (PIPELINE_ROUND * stages))


def stage_blocks(shape: ModelShape, stages: int) -> list[range]:
    """The blocks of each pipeline stage, cut so that the slowest stage is as fast as it can be.

    The head's work counts towards the last stage, and every stage has a block.
    """
    parts, model = shape.parts, shape.architecture
    layers = len(parts.blocks)
    if stages == 1:
        return [range(layers)]
    if not 1 <= stages <= layers:
        raise SettingsError(f"{layers} layers cannot fill {stages} stages. Use --pipeline {layers} or fewer.")
    # Multiplications per token. The embedding is a look-up and costs none.
    attention = 2 * model.seq_len * model.hidden if model else 0
    work = [block.parameters + attention for block in parts.blocks]
    head = parts.last_stage.parameters + parts.tied.parameters
    work[-1] += model.vocab * model.hidden if model and model.vocabulary_head else head
    return list(_balanced(tuple(work), stages))


@lru_cache(maxsize=256)
def _balanced(work: tuple[int, ...], stages: int) -> tuple[range, ...]:
    before = [0, *accumulate(work)]

    def stages_needed(limit: int) -> list[int]:
        """For each n, the fewest stages that hold the first n blocks with none over the limit."""
        needed, start = [0, 1], 0
        for stop in range(2, len(work) + 1):
            overflows = before[stop] - before[start] > limit
            start = stop - 1 if overflows else start
            needed.append(needed[-1] + 1 if overflows else needed[-1])
        return needed

    limits = range(max(work), before[-1] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: stages_needed(limit)[-1] <= stages)]
    needed, cuts = stages_needed(limit), [len(work)]
    for earlier in reversed(range(stages)):
        stop = cuts[0]
        starts = [
            start
            for start in range(earlier, stop)
            if needed[start] <= earlier and before[stop] - before[start] <= limit
        ]
        # Spare blocks go late: early stages hold the embedding and the most micro-batches.
        even = stop * earlier // (earlier + 1)
        cuts.insert(0, min(max(even, starts[0]), starts[-1]))
    return tuple(map(range, cuts, cuts[1:]))


def uneven_split(parts: Parts, tensor: int) -> str | None:
    """The first of the model's sizes that this many tensor ranks do not divide."""
    return next((wording for size, wording in parts.tensor_divides if size % tensor), None)


def why_no_pipeline(parts: Parts) -> str | None:
    missing = "the model declares no blocks. Pass an accel.ModelSpec that names them"
    return parts.no_pipeline or (None if parts.blocks else missing)


def why_no_tensor_parallel(parts: Parts) -> str | None:
    sections = (*parts.blocks, parts.first_stage, parts.last_stage, parts.tied, parts.every_stage)
    missing = "the model declares no layer to split. Pass an accel.ModelSpec with `split`"
    return parts.no_tensor_parallel or (None if any(section.split for section in sections) else missing)


def splits(shape: ModelShape, world_size: int, local_size: int) -> list[tuple[int, int]]:
    """Every (pipeline, tensor) that can work on these ranks, starting with (1, 1)."""
    parts = shape.parts
    most_stages = 1 if why_no_pipeline(parts) else len(parts.blocks)
    most_tensor = 1 if why_no_tensor_parallel(parts) else local_size
    return [
        (stages, tensor)
        for tensor in range(1, most_tensor + 1)
        if local_size % tensor == 0 and not uneven_split(parts, tensor)
        for stages in range(1, min(most_stages, world_size // tensor) + 1)
        if world_size % (stages * tensor) == 0
    ]


def draw(shape: ModelShape, mesh: MeshShape) -> list[str]:
    """One line per stage, with its ranks in each replica of the model."""

    def ranks(replica: int, stage: int) -> str:
        size = mesh.shards * mesh.tensor
        first = (stage * mesh.replicas + replica) * size
        return f"[{_span(range(first, first + size))}]"

    replicas = list(range(mesh.replicas)) if mesh.replicas <= 4 else [0, 1, None, mesh.replicas - 1]
    rows = [["", "holds", *("..." if replica is None else f"replica {replica}" for replica in replicas)]]
    for stage, blocks in enumerate(stage_blocks(shape, mesh.pipeline)):
        cells = ("" if replica is None else ranks(replica, stage) for replica in replicas)
        rows.append([f"stage {stage}", _contents(blocks, stage, mesh.pipeline), *cells])
    if mesh.pipeline > _DRAWN_ROWS:
        rows[_DRAWN_ROWS - 2 : -2] = [["...", *[""] * (len(replicas) + 1)]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if mesh.tensor > 1:
        lines.append(f"Each run of {mesh.tensor} neighbouring ranks splits the layers' matrices.")
    if mesh.shards > 1:
        lines.append(f"Within a bracket, fsdp shards the weights and their state {mesh.shards} ways.")
    return [f"ranks: {mesh}", *(f"  {line}" for line in lines)]


def _contents(blocks: range, stage: int, stages: int) -> str:
    if stages == 1:
        return "the whole model"
    held = f"block {blocks[0]}" if len(blocks) == 1 else f"blocks {_span(blocks)}"
    return f"embedding + {held}" if stage == 0 else f"{held} + head" if stage == stages - 1 else held


def _span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"
