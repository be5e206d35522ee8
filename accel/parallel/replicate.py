"""Whole weights on each data-parallel rank: one alone, or several under DistributedDataParallel."""

import inspect
import logging
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accel.backends import apex
from accel.parallel import world
from accel.parallel.data_parallel import DataParallel, cannot_unfreeze
from accel.parallel.masters import Masters
from accel.parallel.pieces import Piece
from accel.parallel.state import ModelState
from accel.parallel.usage import graph_nodes
from accel.plan.settings import Settings

log = logging.getLogger("accel")
# The wrapper runs between the passes, when buffers must not change. torch 2.13 renamed the option.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}
_REENTRANT = (
    "The model uses reentrant activation checkpointing, which hides parameters from ddp, so gradients are "
    "reduced after the backward pass. To overlap the two, checkpoint with use_reentrant=False."
)


class OneCopy(DataParallel):
    """One data-parallel rank, which has nothing to reduce."""

    def __init__(self, state: ModelState, masters: Masters) -> None:
        self._state, self._masters = state, masters
        self._parameters = [state[name] for name in state.held]

    @property
    def pieces(self) -> list[Piece]:
        return self._masters.pieces

    def make_trainable(self, names: list[str]) -> None:
        self._masters.make_trainable(names)

    def take_gradients(self) -> None:
        self._masters.take_gradients()

    def publish(self) -> None:
        self._masters.publish()

    def gradient_takers(self) -> Iterable[Tensor]:
        return self._parameters

    def has_final_gradients(self, last: bool) -> bool:
        return world.size() == 1 or last


class LossCarrier(nn.Module):
    """Holds parameters and passes a finished loss through.

    A data-parallel wrapper needs to see only the loss, so users keep calling their own module.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        # Not the model itself, whose buffers and SyncBatchNorm layers a wrapper would act on.
        self.weights = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Replicas(OneCopy):
    def __init__(self, state: ModelState, masters: Masters, settings: Settings, may_skip: bool) -> None:
        """`may_skip` says that a pass may leave parameters unused."""
        super().__init__(state, masters)
        self._bucket_mb, self._may_skip = settings.bucket_mb, may_skip
        self._graph_was_searched = not may_skip
        self._reducer: DistributedDataParallel | None = None
        self._late_reducer: DistributedDataParallel | None = None
        if not settings.delay_allreduce:
            self._build_reducer()

    def _build_reducer(self) -> None:
        """It reduces the parameters that take gradients now."""
        self._reduced = [parameter.requires_grad for parameter in self._parameters]
        if any(self._reduced):
            self._reducer = self._wrap(self._parameters, self._may_skip)

    def _wrap(self, parameters: list[nn.Parameter], may_skip: bool) -> DistributedDataParallel:
        return DistributedDataParallel(
            LossCarrier(parameters),
            init_sync=False,
            bucket_cap_mb=self._bucket_mb,  # type: ignore[arg-type]
            find_unused_parameters=may_skip,
            gradient_as_bucket_view=True,
            **_NO_BUFFER_SYNC,
        )

    def make_trainable(self, names: list[str]) -> None:
        super().make_trainable(names)
        self._late_reducer = None

    def backward(self, loss: Tensor, first: bool, last: bool) -> None:
        if self._reducer is not None and self._reduced != [one.requires_grad for one in self._parameters]:
            self._reducer = None
            # In the middle of a step, a new reducer would miss the gradients of what has just been frozen.
            if first:
                self._build_reducer()
        if self._reducer is not None and not self._graph_was_searched:
            self._graph_was_searched = True
            if world.any_rank(any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(loss))):
                self._reducer = None
                if world.everyone().index == 0:
                    log.warning(_REENTRANT)
        if self._reducer is None:
            loss.backward()
            return
        with nullcontext() if last else self._reducer.no_sync():
            self._reducer(loss).backward()

    def has_final_gradients(self, last: bool) -> bool:
        return world.size() == 1 or (last and self._reducer is not None)

    def take_gradients(self) -> None:
        if self._reducer is None:
            self._reduce_late()
        super().take_gradients()

    @torch.enable_grad()
    def _reduce_late(self) -> None:
        """Hand finished gradients to twins of the parameters, which have none of the script's hooks."""
        trainable = [self._state[name] for name in self._state.trainable]
        users = world.everyone().count([parameter.grad is not None for parameter in trainable])
        if self._late_reducer is None:
            self._late_reducer = self._wrap([nn.Parameter(one.detach()) for one in trainable], may_skip=False)
        twins = list(self._late_reducer.parameters())
        for parameter, twin in zip(trainable, twins, strict=True):
            twin.grad, parameter.grad = None if parameter.grad is None else parameter.grad.to_dense(), None
        # A backward pass that reaches every twin, and adds zeros.
        self._late_reducer(torch.stack([twin.view(-1)[:0].sum().float() for twin in twins]).sum()).backward()
        for parameter, twin, used in zip(trainable, twins, users, strict=True):
            parameter.grad, twin.grad = twin.grad if used else None, None


class ApexReplicas(OneCopy):
    """Through apex's wrapper, where an installed apex still has one."""

    def __init__(self, state: ModelState, masters: Masters, settings: Settings) -> None:
        super().__init__(state, masters)
        message_size = settings.message_size or int(settings.bucket_mb * 2**20 / 4)
        carrier = LossCarrier(self._parameters)
        self._reducer = apex.distributed_data_parallel(carrier, settings.delay_allreduce, message_size)

    def make_trainable(self, names: list[str]) -> None:
        raise cannot_unfreeze(names, "apex's wrapper reduces the parameters that it began with")

    def backward(self, loss: Tensor, first: bool, last: bool) -> None:
        if last:
            self._reducer.enable_allreduce()
        else:
            self._reducer.disable_allreduce()
        self._reducer(loss).backward()
