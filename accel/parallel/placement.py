"""Which part of each parameter and buffer this rank holds, and which rank answers for a part held twice."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from accel.checkpoint.region import Region
from accel.parallel import world
from accel.parallel.dtensors import local_region
from accel.parallel.mesh import Mesh
from accel.parallel.pieces import Piece
from accel.parallel.stages import StageMap
from accel.parallel.state import ModelState
from accel.plan.layout import stage_blocks


class Placement:
    def __init__(self, state: ModelState, mesh: Mesh) -> None:
        """Collective."""
        self.state, self.mesh = state, mesh
        stages = mesh.shape.pipeline
        self.stages = StageMap(state, stage_blocks(state.shape, stages) if stages > 1 else [range(0)])
        self._holders = {name: self.stages.holders(*aliases) for name, aliases in state.aliases.items()}
        self._split_dims = state.parts.split_dims if mesh.shape.tensor > 1 else {}

        # The groups over which a parameter's gradient is only a part of the whole.
        self._partial_over: dict[str, list[dist.ProcessGroup]] = {}
        for name, holders in self._holders.items():
            groups = [mesh.across_stages(holders)] if len(holders) > 1 else []
            if mesh.shape.tensor > 1 and name in state.parts.per_head:
                groups.append(mesh["tensor"].get_group())
            if groups:
                self._partial_over[name] = groups

    def region(self, name: str) -> Region:
        mesh = self.mesh
        tensor, shard = (mesh.shape.tensor, mesh.tensor_rank), (mesh.shape.shards, mesh.shard)
        return local_region(self.state.shapes[name], self._split_dims.get(name), tensor, shard)

    def is_whole_in_tensor_group(self, piece: Piece) -> bool:
        return piece.name not in self._split_dims

    def answers_for(self, path: str) -> bool:
        """Whether this rank is the one that saves a buffer, or anything else that is never split."""
        mesh = self.mesh
        return not mesh.data_rank and not mesh.tensor_rank and self.stages.holders(path)[0] == mesh.stage

    def pieces(self, masters: Mapping[str, Tensor]) -> list[Piece]:
        shapes, trainable = self.state.shapes, set(self.state.trainable)
        return [
            Piece(name, shapes[name], self.region(name), master, name in trainable, self._is_primary(name))
            for name, master in masters.items()
        ]

    def _is_primary(self, name: str) -> bool:
        mesh = self.mesh
        return (
            not mesh.replica
            # FSDP shards everything but a scalar.
            and (not mesh.shard or bool(self.state.shapes[name]))
            and (not mesh.tensor_rank or name in self._split_dims)
            and self._holders[name][0] == mesh.stage
        )

    def sum_partial_gradients(self, pieces: list[Piece], device: torch.device) -> None:
        """Complete the gradients of weights that several stages use, or each tensor rank on its own heads."""
        if not self._partial_over:
            return
        masters = {piece.name: piece.master for piece in pieces}
        has_gradient = [name in masters and masters[name].grad is not None for name in self._partial_over]
        for name, users in zip(self._partial_over, world.everyone().count(has_gradient), strict=True):
            if not users or name not in masters:
                continue
            master = masters[name]
            grad = (master.new_zeros(master.shape) if master.grad is None else master.grad).to(device)
            for group in self._partial_over[name] if grad.numel() else ():
                dist.all_reduce(grad, group=group)
            master.grad = grad.to(master.device)
