"""What each engine can do and what it needs. The settings, the planner and the engines read it here."""

from dataclasses import dataclass
from typing import Literal

OFFLOADS = ("none", "optimizer", "parameters", "all")


@dataclass(frozen=True)
class EngineKind:
    name: str
    # Whether several ranks can each take a share of the batch.
    data_parallel: bool = True
    # Whether it runs a model that is whole, and one that pipeline or tensor parallelism has split.
    whole_models: bool = True
    split_models: bool = False
    zero_stages: tuple[int, ...] = (0,)
    offloads: tuple[str, ...] = ("none",)
    # Whether it can shard over some of the data-parallel ranks, and keep replicas on the others.
    takes_shards: bool = False
    # Whether the optimizer gets shards of tensors, and the ranks send weights in the run's precision.
    partitions: bool = False
    # The ZeRO stages at which it reduces a whole model's gradients in buckets, and how it sizes them.
    bucket_stages: tuple[int, ...] = ()
    buckets_in_elements: bool = False
    can_delay_allreduce: bool = False
    # The vendor's library that it needs, and the engine that takes its place without that library.
    library: Literal["apex", "deepspeed"] | None = None
    fallback: "EngineKind | None" = None


SINGLE = EngineKind("single", data_parallel=False)
MODEL_PARALLEL = EngineKind("model-parallel", data_parallel=False, whole_models=False, split_models=True)
DDP = EngineKind("ddp", split_models=True, bucket_stages=(0,), can_delay_allreduce=True)
APEX_DDP = EngineKind(
    "apex-ddp",
    bucket_stages=(0,),
    buckets_in_elements=True,
    can_delay_allreduce=True,
    library="apex",
    fallback=DDP,
)
FSDP = EngineKind(
    "fsdp", split_models=True, zero_stages=(3,), offloads=("none", "all"), takes_shards=True, partitions=True
)
DEEPSPEED = EngineKind(
    "deepspeed",
    zero_stages=(0, 1, 2, 3),
    offloads=OFFLOADS,
    partitions=True,
    bucket_stages=(1, 2, 3),
    library="deepspeed",
)

ENGINES = {engine.name: engine for engine in (SINGLE, DDP, APEX_DDP, FSDP, DEEPSPEED, MODEL_PARALLEL)}

# The lowest ZeRO stage that shards what each kind of offload moves.
LEAST_STAGE = {"none": 0, "optimizer": 1, "parameters": 3, "all": 3}


def runs_on_fsdp(engine: EngineKind, is_split: bool) -> bool:
    """Whether FSDP2 holds the weights. Replicas of a split model are FSDP2 with one shard."""
    return engine is FSDP or (is_split and engine.data_parallel)
