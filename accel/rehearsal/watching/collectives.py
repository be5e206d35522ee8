"""Writes down each collective before it starts, so that the parent can tell which ranks disagree."""

from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload

from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.watching.frames import Args, Kwargs
from accel.simulators.callers import callers
from accel.simulators.operators import tensors_in

# The first of these in an operator's name, without underscores, says what it is.
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    **{name: name for name in ("broadcast", "barrier", "reduce", "gather", "scatter")},
}
# The arguments whose total size must be the same on all ranks. In other collectives it may rightly differ.
_SIZED_BY = {
    "all_reduce": "",
    "broadcast": "",
    "reduce": "",
    "all_gather": "output",
    "reduce_scatter": "input",
}


def note_collective(journal: JournalWriter, operator: OpOverload, args: Args, kwargs: Kwargs) -> None:
    name = operator.__name__.replace("_", "")
    kind = next((kind for word, kind in _KINDS.items() if word in name), None)
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    if kind is None or (group := _group_of(given)) is None or group.size() < 2:
        return
    if tensors := tensors_in([given[name] for name in given if _SIZED_BY.get(kind, "-") in name]):
        dtype = str(tensors[0].dtype).removeprefix("torch.")
        kind += f" of {sum(tensor.numel() for tensor in tensors):,} {dtype}"
    if "root_rank" in given:
        kind += f" with root {given['root_rank']}"
    members = dist.get_process_group_ranks(group)
    journal.write(
        "collective",
        group=group.group_name,
        members=members,
        rank=dist.get_rank(),
        what=kind,
        places=callers(),
    )


def _group_of(given: Kwargs) -> dist.ProcessGroup | None:
    if "process_group" in given:
        group: Any = dist.ProcessGroup.unbox(given["process_group"])
    else:
        name: Any = given.get("group_name")
        group = torch._C._distributed_c10d._resolve_process_group(name) if type(name) is str else name  # type: ignore[arg-type]
    # A library may keep a group that torch.distributed does not know.
    return group if group in dist.distributed_c10d._world.pg_group_ranks else None
