"""One stage of a model under torch's 1F1B schedule.

Every stage runs the user's own loss function on the same rows, so each derives the same masks and positions.
What lies before the stage passes the received states through, and the call ends after its last block.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage

from accel.data.batches import rank_share
from accel.engines.step.micro_batches import MicroBatch
from accel.errors import ModelError
from accel.parallel import world
from accel.parallel.torch_internals import pipeline_schedule
from accel.plan.layout import PIPELINE_ROUND

Forward = Callable[[MicroBatch], Any]
Finish = Callable[[MicroBatch, Any], Tensor]
Step = Callable[..., Any]


class _Boundary(BaseException):
    """Ends a forward pass early. It is no Exception, so that a loss function's handlers let it by."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop(module: nn.Module, args: Any, hidden: Tensor) -> None:
    raise _Boundary(hidden)


def _until_boundary(forward: Forward, part: MicroBatch, after: nn.Module) -> Tensor:
    hook = after.register_forward_hook(_stop)
    try:
        forward(part)
    except _Boundary as boundary:
        return boundary.hidden
    finally:
        hook.remove()
    raise ModelError("Under --pipeline the loss function must call the model once. This one did not.")


class _Work(nn.Module):
    """The stage as torch sees it: each call does the next micro-batch."""

    def __init__(self) -> None:
        super().__init__()
        self.queue: deque[Callable[[Tensor], Tensor]] = deque()

    def forward(self, received: Tensor) -> Tensor:
        return self.queue.popleft()(received)


class Pipeline:
    def __init__(self, model: Any, blocks: range, mesh: DeviceMesh, device: torch.device) -> None:
        self._model, self._mesh, self._device = model, mesh, device
        self.first, self.last = blocks.start == 0, blocks.stop == len(model.blocks)
        self._last_block = model.blocks[blocks.stop - 1]
        self._received: Tensor | None = None
        self._running = False
        self._work = _Work()
        self._schedules: dict[bool, tuple[tuple[int, int, torch.dtype], Step]] = {}
        for block in model.blocks[: blocks.start]:
            block.forward = lambda hidden, *args, **kwargs: hidden
        if not self.first:
            model.embedding.forward = self._take_received
        model.embedding.register_forward_pre_hook(self._refuse_direct_call)

    def run(self, parts: list[MicroBatch], forward: Forward, finish: Finish) -> None:
        """All passes of a step; forward only where gradients are off.

        On the last stage, `finish` gets each result of `forward` and returns what to differentiate.
        """
        self._running = True
        try:
            rounds = -(-len(parts) // (PIPELINE_ROUND * self._mesh.size()))
            for number in range(rounds):
                self._run_round(parts[slice(*rank_share(len(parts), rounds, number))], forward, finish)
        finally:
            self._running, self._received = False, None

    def _run_round(self, parts: list[MicroBatch], forward: Forward, finish: Finish) -> None:
        shapes, dtype = self._hidden_shapes(parts, forward)
        training = torch.is_grad_enabled()
        capacity, step = self._schedule(training, len(parts), max(map(math.prod, shapes)), dtype)

        def stage(part: MicroBatch, shape: torch.Size, received: Tensor) -> Tensor:
            self._received = None if self.first else received[: shape.numel()].view(shape)
            if self.last:
                return finish(part, forward(part)).reshape(1)
            hidden = _until_boundary(forward, part, self._last_block).to(dtype)
            sent = F.pad(hidden.flatten(), (0, capacity - hidden.numel()))
            return sent if sent.requires_grad or not training else sent.requires_grad_()

        self._work.queue = deque(partial(stage, *pair) for pair in zip(parts, shapes, strict=True))
        # The schedule wants an input and a target to cut up; the real rows are in the queue.
        ticks = torch.zeros(len(parts), device=self._device)
        step(*([ticks] if self.first else []), target=ticks if self.last else None)

    def _hidden_shapes(
        self, parts: list[MicroBatch], forward: Forward
    ) -> tuple[list[torch.Size], torch.dtype]:
        """Rows and lengths differ between micro-batches, and only the first stage's embedding can tell."""
        found = None
        if self.first:
            with torch.no_grad():
                states = (_until_boundary(forward, part, self._model.embedding) for part in parts)
                found = [(hidden.shape, hidden.dtype) for hidden in states]
        found = world.gather_objects(found)[int(self._mesh.mesh[0])]
        assert found is not None
        return [shape for shape, _ in found], found[0][1]

    def _schedule(self, training: bool, count: int, elements: int, dtype: torch.dtype) -> tuple[int, Step]:
        """Stages exchange flat buffers of one size, which is kept until a micro-batch outgrows it."""
        if training in self._schedules:
            (kept_count, capacity, kept_dtype), schedule = self._schedules[training]
            if (kept_count, kept_dtype) == (count, dtype) and elements <= capacity:
                return capacity, schedule
        buffer = torch.empty(elements, dtype=dtype, device="meta", requires_grad=training)
        stage = PipelineStage(
            self._work,
            self._mesh.get_local_rank(),
            self._mesh.size(),
            self._device,
            input_args=torch.empty(1, device="meta") if self.first else buffer,
            output_args=torch.empty(1, device="meta", requires_grad=training) if self.last else buffer,
            group=self._mesh.get_group(),
        )
        schedule = pipeline_schedule(stage, count, (lambda loss, _: loss.sum()) if training else None)
        self._schedules[training] = (count, elements, dtype), schedule
        return elements, schedule

    def _take_received(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden, self._received = self._received, None
        if hidden is None:
            raise ModelError("Under --pipeline the loss function must call the model once, not more often.")
        return hidden

    def _refuse_direct_call(self, module: nn.Module, args: Any) -> None:
        if not self._running:
            raise ModelError(
                "Under --pipeline a rank holds only its stage, so the model cannot be called by itself. "
                "Use engine.train_step and engine.eval_step."
            )
