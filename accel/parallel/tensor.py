"""Tensor parallelism: the layers that a spec names are split over the ranks of one axis of the mesh."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from accel.ops import VocabularyHead
from accel.ops.split_loss import replicated
from accel.parallel import torch_internals
from accel.parallel.blocks import has_parameters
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
        if isinstance(layer, VocabularyHead):
            # It computes its logits or its loss from split weights by itself.
            for name, parameter in list(layer.named_parameters()):
                rows = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
                layer.register_parameter(name, nn.Parameter(rows, parameter.requires_grad))
            continue
        if split == "columns":
            layer.register_forward_pre_hook(inputs.share)
        elif split in ("rows", "rows-scattered"):
            layer.register_forward_pre_hook(inputs.forget)
        elif isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(inputs.replicate)
        torch_internals.parallelize_module(layer, mesh, _style(layer, split), src_data_rank=None)
    # Each layer has made a parameter of its own, which has parted the tied ones.
    for name in state.held.keys() & state.parts.split_dims:
        state.assign(name, state[name].detach())


def _style(layer: nn.Module, split: Split) -> ParallelStyle:
    if split == "columns":
        return ColwiseParallel()
    if split == "rows":
        return RowwiseParallel()
    if split == "rows-scattered" or isinstance(layer, nn.Embedding):
        return RowwiseParallel(input_layouts=Replicate())
    return ColwiseParallel(output_layouts=Replicate())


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
