"""The part of a model that falls to one rank of a pipeline stage, before any ZeRO sharding."""

from dataclasses import dataclass

from accel.plan.layout import stage_blocks
from accel.plan.settings import Settings
from accel.plan.shape import ModelShape


@dataclass(frozen=True)
class Share:
    """Sizes are in parameters."""

    parameters: float
    trainable: float
    largest: float
    # What fsdp and ZeRO 3 gather at once: one block, and everything outside the blocks.
    block: float
    ends: float
    blocks: int = 0
    # The token table, which is also the size of a vocabulary head.
    table: float = 0
    first: bool = True
    last: bool = True
    # Stages from this one to the last, which is how many micro-batches can wait here at once.
    depth: int = 1
    # Frozen parameters that stay in half precision.
    frozen_halves: int = 0


def shares(settings: Settings, shape: ModelShape) -> list[Share]:
    """One for each stage that may be the fullest."""
    model, split, stages = shape.architecture, settings.tensor_parallel, settings.pipeline
    if model is None:
        largest = shape.largest_tensor
        halves = dict(shape.frozen_halves).get(settings.precision.removesuffix("-master"), 0)
        return [Share(shape.parameters, shape.trainable, largest, largest, ends=0, frozen_halves=halves)]
    table, block = model.vocab * model.hidden, model.block_parameters / split
    found: dict[tuple[int, bool, bool], Share] = {}
    for stage, blocks in enumerate(stage_blocks(shape, stages)):
        first, last = stage == 0, stage == stages - 1
        if (len(blocks), first, last) in found:
            continue  # An earlier stage of the same size has more micro-batches waiting.
        tables = first + (last and model.vocabulary_head and not (model.tied and first))
        unsplit_head = model.head_parameters - table * (model.vocabulary_head and not model.tied)
        ends = tables * table / split + first * (model.embedding_parameters - table) + last * unsplit_head
        parameters = len(blocks) * block + ends
        found[len(blocks), first, last] = Share(
            parameters=parameters,
            trainable=parameters * shape.trainable / shape.parameters,
            largest=max(bool(tables) * table, model.mlp * model.hidden) / split,
            block=block,
            ends=ends,
            blocks=len(blocks),
            table=table / split,
            first=first,
            last=last,
            depth=stages - stage,
        )
    return list(found.values())
