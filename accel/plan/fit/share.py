"""The part of a model that falls to one rank of a pipeline stage, before any sharding."""

from dataclasses import dataclass
from functools import lru_cache

from accel.plan.layout import stage_blocks
from accel.plan.shape import ModelShape, Section


@dataclass(frozen=True)
class Share:
    """Sizes are in parameters."""

    parameters: float
    trainable: float
    largest_tensor: float
    # What fsdp and ZeRO 3 gather at once: the largest block, and everything outside the blocks.
    block: float
    ends: float
    blocks: int
    # The token table, which is also the size of a vocabulary head.
    table: float
    # A matrix of which the first and the last stage each hold a copy.
    tied: float
    first: bool
    last: bool
    # Stages from this one to the last, which is how many micro-batches can wait here at once.
    depth: int

    @property
    def neighbours(self) -> int:
        """The stages with which this one exchanges hidden states."""
        return [self.first, self.last].count(False)


@lru_cache(maxsize=256)
def shares(shape: ModelShape, stages: int, tensor: int) -> tuple[Share, ...]:
    """One for each stage that may be the fullest."""
    parts, model = shape.parts, shape.architecture

    def local(*sections: Section) -> float:
        return sum(section.parameters - section.split + section.split / tensor for section in sections)

    outside = (parts.first_stage, parts.last_stage, parts.tied, parts.every_stage)
    declared = sum(section.parameters for section in (*parts.blocks, *outside))
    splits_table = any(section.split for section in outside)
    table = model.vocab * model.hidden / (tensor if splits_table else 1) if model else 0
    found: dict[tuple[float, int, bool, bool], Share] = {}
    for stage, numbers in enumerate(stage_blocks(shape, stages)):
        first, last = stage == 0, stage == stages - 1
        blocks = [local(parts.blocks[number]) for number in numbers]
        tied = local(parts.tied) if first or last else 0
        ends = local(parts.every_stage) + tied + max(0, shape.parameters - declared)
        ends += (local(parts.first_stage) if first else 0) + (local(parts.last_stage) if last else 0)
        parameters = sum(blocks) + ends
        if model:
            has_table = first or (last and model.vocabulary_head)
            largest = max(table if has_table else 0, model.mlp * model.hidden / tensor)
        else:
            largest = min(shape.largest_tensor, max([ends, *blocks]))
        share = Share(
            parameters=parameters,
            trainable=parameters * shape.trainable / max(1, shape.parameters),
            largest_tensor=largest,
            # A model that declares no blocks is taken to be gathered a tensor at a time.
            block=max(blocks, default=largest),
            ends=ends if blocks else 0,
            blocks=len(blocks),
            table=table,
            tied=tied if stages > 1 else 0,
            first=first,
            last=last,
            depth=stages - stage,
        )
        # Of two stages of the same size, the earlier has more micro-batches waiting.
        found.setdefault((parameters, len(blocks), first, last), share)
    return tuple(found.values())
