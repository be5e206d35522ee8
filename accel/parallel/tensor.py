"""Splits a model's attention, MLP and vocabulary over the ranks of a mesh."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
)

from accel.ops import IGNORED, VocabularyHead
from accel.parallel.state import ModelState
from accel.parallel.torch_internals import parallelize_module


class TensorParallel:
    def __init__(self, source: ModelState, mesh: DeviceMesh) -> None:
        self._source, self._mesh = source, mesh
        self._sharding_loss = False

    def split_block(self, block: Any) -> None:
        styles = {name: ColwiseParallel() for name in block.column_parallel}
        self._apply(block, styles | {name: RowwiseParallel() for name in block.row_parallel})

    def split_ends(self, modules: list[nn.Module]) -> None:
        """Split the token table and the vocabulary head, where they are among `modules`, by token."""
        source = self._source
        tokens = source.model.get_submodule("embedding.tokens")
        if any(tokens in module.children() for module in modules):
            (name,) = source.names_in([tokens])
            self._apply(tokens, RowwiseParallel(input_layouts=Replicate()))
            # The new parameter goes under the head's name too, if the two are tied.
            source.assign(name, source[name].detach())
        for head in (module for module in modules if isinstance(module, VocabularyHead)):
            for name in source.names_in([head]):
                if not isinstance(source[name], DTensor):
                    rows = distribute_tensor(
                        source[name].detach(), self._mesh, [Shard(0)], src_data_rank=None
                    )
                    source.assign(name, rows)
            head.forward = partial(self._sharded_head, head)  # type: ignore[method-assign]

    @contextmanager
    def sharded_loss(self) -> Iterator[None]:
        """Inside, cross-entropy and its gradient work on sharded logits. It may be nested."""
        if self._sharding_loss:
            yield
            return
        self._sharding_loss = True
        try:
            with loss_parallel():
                yield
        finally:
            self._sharding_loss = False

    def _apply(self, module: nn.Module, styles: Any) -> None:
        # Every rank has made the same whole weight, so each keeps its part and nothing is sent.
        parallelize_module(module, self._mesh, styles, src_data_rank=None)

    def _sharded_head(self, head: VocabularyHead, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        replicated = DTensor.from_local(hidden, self._mesh, [Replicate()], run_check=False)
        logits = F.linear(replicated, head.weight, head.bias)
        if targets is None:
            return logits
        with self.sharded_loss():
            total: Any = F.cross_entropy(logits.float(), targets, reduction="sum")
        return total.to_local() / (targets != IGNORED).sum().clamp(min=1)
