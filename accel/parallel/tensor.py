"""Tensor parallelism: the layers that a spec names are split over the ranks of one axis of the mesh."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from accel import torch_internals
from accel.checkpoint.region import even_share
from accel.ops import VocabularyHead
from accel.ops.split_loss import replicated
from accel.parallel.blocks import has_parameters
from accel.parallel.calls import extend_class
from accel.parallel.spec import Split
from accel.parallel.state import ModelState


def split_layers(state: ModelState, mesh: DeviceMesh) -> None:
    """The parameters are on the meta device, so nothing is copied or sent."""
    modules = {path: one for path, one in state.model.named_modules() if has_parameters(one)}
    inputs = _SharedInputs(mesh)
    for path, split in state.parts.splits.items():
        if path not in modules or split == "per-head":
            continue  # Another stage holds it, or it stays whole.
        layer = modules[path]
        if isinstance(layer, nn.Embedding):
            _split_by_token(layer, mesh)
            extend_class(layer, _SplitTable)
        elif isinstance(layer, VocabularyHead) and split == "vocabulary":
            _split_by_token(layer, mesh)  # It computes its logits or its loss from split weights by itself.
        else:
            style, before = _STYLES[split]
            layer.register_forward_pre_hook(partial(before, inputs))
            torch_internals.parallelize_module(layer, mesh, style(), src_data_rank=None)
    # Each layer has made a parameter of its own, which has parted the tied ones.
    for name in state.held.keys() & state.parts.split_dims:
        state.assign(name, state[name].detach())


def _split_by_token(layer: nn.Module, mesh: DeviceMesh) -> None:
    for name, parameter in list(layer.named_parameters()):
        rows = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
        layer.register_parameter(name, nn.Parameter(rows, parameter.requires_grad))


class _SplitTable(nn.Module):
    """For an embedding. torch's own style would give every rank a gradient of the whole table's size."""

    weight: DTensor
    padding_idx: int | None

    def forward(self, input: Tensor) -> Tensor:
        mesh, own = self.weight.device_mesh, self.weight.to_local()
        first, last = even_share(len(self.weight), mesh.size(), mesh.get_local_rank())
        padding = self.padding_idx - first if self.padding_idx in range(first, last) else None  # type: ignore[operator]
        # The last rank of a small vocabulary may hold no token.
        table = own if last > first else F.pad(own, (0, 0, 0, 1))
        found = F.embedding((input - first).clamp(0, len(table) - 1), table, padding)
        found = found.masked_fill(((input < first) | (input >= last)).unsqueeze(-1), 0)
        return DTensor.from_local(found, mesh, [Partial()], run_check=False).full_tensor()


class _SharedInputs:
    """Layers that take the same input, such as queries, keys and values, share its gradient's all-reduce."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._known: list[tuple[Tensor, object, DTensor]] = []

    def replicate(self, layer: nn.Module, args: Any) -> Any:
        return replicated(args[0], self._mesh), *args[1:]

    def share(self, layer: nn.Module, args: Any) -> Any:
        given = args[0]
        stamp = None
        if not torch.compiler.is_compiling():
            stamp = torch_internals.version(given), torch.is_grad_enabled()
        for known, known_stamp, shared in self._known:
            if known is given and known_stamp == stamp:
                return shared, *args[1:]
        self._known.append((given, stamp, replicated(given, self._mesh)))
        return self._known[-1][2], *args[1:]

    def forget(self, layer: nn.Module, args: Any) -> None:
        """A layer that is split by rows ends the sublayer."""
        self._known.clear()


# For each way to split a linear layer: torch's style, and what happens to its input first.
_STYLES: dict[Split, tuple[Callable[[], ParallelStyle], Callable[..., Any]]] = {
    "columns": (ColwiseParallel, _SharedInputs.share),
    "columns-gathered": (partial(ColwiseParallel, output_layouts=Replicate()), _SharedInputs.replicate),
    "vocabulary": (partial(ColwiseParallel, output_layouts=Replicate()), _SharedInputs.replicate),
    "rows": (RowwiseParallel, _SharedInputs.forget),
    "rows-scattered": (partial(RowwiseParallel, input_layouts=Replicate()), _SharedInputs.forget),
}
