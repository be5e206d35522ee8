"""The one mesh of ranks, pipeline × replicas × shards × tensor, and this rank's place on it."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from accel.parallel import world
from accel.parallel.peers import Peers
from accel.plan.engines import ENGINES, runs_on_fsdp
from accel.plan.layout import MeshShape
from accel.plan.plan import Plan

# Engines of one job share a mesh, because each process group holds sockets and threads.
_meshes: WeakKeyDictionary[dist.ProcessGroup | None, dict[tuple[MeshShape, str], "Mesh"]] = (
    WeakKeyDictionary()
)


def uses_fsdp(plan: Plan) -> bool:
    return runs_on_fsdp(ENGINES[plan.settings.engine], plan.mesh.is_split)


def holds_parts(plan: Plan) -> bool:
    """Whether no rank has all the masters."""
    return plan.mesh.is_split or bool(plan.settings.zero)


def mesh_of(shape: MeshShape, device_type: str) -> "Mesh":
    """Collective."""
    known = _meshes.setdefault(dist.group.WORLD, {}) if dist.is_initialized() else {}
    if (shape, device_type) not in known:
        known[shape, device_type] = Mesh(shape, device_type)
    return known[shape, device_type]


class Mesh:
    """Making a process group takes all ranks, so all must first use an axis or a group at the same point."""

    def __init__(self, shape: MeshShape, device_type: str) -> None:
        self.shape, self._device_type = shape, device_type
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.stage, self.data_rank = shape.stage(self.rank), shape.data_rank(self.rank)
        self.replica, self.shard = divmod(self.data_rank, shape.shards)
        self.tensor_rank = self.rank % shape.tensor
        # Ranks by stage, data-parallel rank and tensor rank.
        self._ranks = torch.arange(world.size(), device="cpu").view(shape.pipeline, -1, shape.tensor)
        self._stage_groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self.peers = self._find_peers()

    def __getitem__(self, axes: str | tuple[str, ...]) -> DeviceMesh:
        return self._device_mesh[axes]

    @property
    def data(self) -> DeviceMesh:
        """The axes that FSDP works on."""
        return self["replicas", "shards"] if self.shape.replicas > 1 else self["shards"]

    @cached_property
    def _device_mesh(self) -> DeviceMesh:
        # FSDP needs an axis of shards even where there is one. Other axes of one rank are left out.
        sizes = {axis: size for axis, size in self.shape._asdict().items() if size > 1 or axis == "shards"}
        return init_device_mesh(self._device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    @cached_property
    def statistics_group(self) -> dist.ProcessGroup:
        """The peers again, in a group whose collectives need no fixed order among an engine's."""
        return _own_group(self._peer_lists())

    def across_stages(self, stages: tuple[int, ...]) -> dist.ProcessGroup:
        """The group of the ranks that have this rank's place in these stages. None in other stages."""
        if stages not in self._stage_groups:
            self._stage_groups[stages] = _own_group(self._ranks[list(stages)].flatten(1).t().tolist())
        return self._stage_groups[stages]

    @property
    def first_stage_rank(self) -> int:
        """The rank that starts this rank's pipeline."""
        return self.data_rank * self.shape.tensor + self.tensor_rank

    def _peer_lists(self) -> list[list[int]]:
        return self._ranks.transpose(1, 2).flatten(0, 1).tolist()

    def _find_peers(self) -> Peers:
        if self.shape.data_parallel == 1:
            return Peers((self.rank,))
        if not self.shape.is_split:
            return world.everyone()
        lists = self._peer_lists()
        device_group = _own_group(lists)
        host_group = device_group if world.carries_host_tensors() else _own_group(lists, backend="gloo")
        own = next(ranks for ranks in lists if self.rank in ranks)
        return Peers(own, self.data_rank, device_group, host_group)


def _own_group(lists: Sequence[list[int]], backend: str | None = None) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration(lists, backend=backend)[0]
