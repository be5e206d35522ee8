"""Data parallelism through torch's DistributedDataParallel."""

import inspect
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accel.engines.base import log
from accel.engines.optimizers.updater import StepReport
from accel.engines.single import SingleEngine
from accel.parallel import all_reduce, world
from accel.parallel.pieces import Piece
from accel.parallel.usage import graph_nodes

# The wrapper runs between the passes, when buffers must not change. torch 2.13 renamed the option.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}
_REENTRANT = (
    "The model uses reentrant activation checkpointing, which hides parameters from ddp, so gradients are "
    "reduced after the backward pass. To overlap the two, checkpoint with use_reentrant=False."
)


class LossCarrier(nn.Module):
    """Holds the model's parameters and passes a finished loss through.

    A data-parallel wrapper needs to see only the loss, so users keep calling their own module.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Not the model itself, whose buffers and SyncBatchNorm layers a wrapper would act on.
        self.weights = nn.ParameterList(model.parameters())

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DdpEngine(SingleEngine):
    def _place(self) -> list[Piece]:
        pieces = super()._place()
        self._graph_was_searched = not self._may_skip_parameters
        self._reducer: DistributedDataParallel | None = None
        if not self.plan.settings.delay_allreduce:
            self._build_reducer()
        return pieces

    def _build_reducer(self) -> None:
        """It reduces the parameters that take gradients now."""
        self._reduced = [parameter.requires_grad for parameter in self.model.parameters()]
        if any(self._reduced):
            self._reducer = DistributedDataParallel(
                LossCarrier(self.model),
                init_sync=False,
                bucket_cap_mb=self.plan.settings.bucket_mb,  # type: ignore[arg-type]
                find_unused_parameters=self._may_skip_parameters,
                gradient_as_bucket_view=True,
                **_NO_BUFFER_SYNC,
            )

    def _backward(self, loss: Tensor, last: bool) -> None:
        if self._reducer is not None and self._reduced != [
            p.requires_grad for p in self._parameters.values()
        ]:
            self._reducer = None
            # In the middle of a step, a new reducer would miss the gradients of what has just been frozen.
            if self._pending_passes <= 1:
                self._build_reducer()
        if self._reducer is not None and not self._graph_was_searched:
            self._graph_was_searched = True
            if world.any_rank(any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(loss))):
                self._reducer = None
                if self.rank == 0:
                    log.warning(_REENTRANT)
        if self._reducer is None:
            loss.backward()
            return
        with nullcontext() if last else self._reducer.no_sync():
            self._reducer(loss).backward()

    def _has_final_gradients(self, last: bool) -> bool:
        return self.world_size == 1 or (last and self._reducer is not None)

    def _update(self, divisor: float) -> StepReport:
        if self._reducer is None:
            trainable = [self._parameters[name] for name in self._source.trainable]
            all_reduce.average_used(trainable, self.plan.settings.bucket_mb)
        return super()._update(divisor)
