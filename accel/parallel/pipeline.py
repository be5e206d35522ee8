"""Runs a stage under torch's 1F1B schedule.

Only the script's loss function knows how a batch becomes the model's arguments, so every stage starts it, and
its call of the model runs the stage. On the last stage it goes on to its loss. Elsewhere it has no logits to
go on with, and ends there.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.data.batches import rank_share
from accel.errors import AccelError, ModelError
from accel.parallel import world
from accel.parallel.calls import Call, wrap_call
from accel.parallel.inferred import LAYER_OUTPUTS
from accel.parallel.mesh import Mesh
from accel.parallel.stages import Stage
from accel.plan.layout import PIPELINE_ROUND
from accel.torch_internals import pipeline_schedule, pipeline_stage


@dataclass(frozen=True)
class Passes:
    """What the pipeline needs for one micro-batch."""

    around_forward: Callable[[], AbstractContextManager[None]]
    # Runs the script's loss function.
    forward: Callable[[], Any]
    # On the last stage, from the loss function's result to what is differentiated.
    finish: Callable[[Any], Tensor]
    # The context of the backward pass from a stage's output.
    around_backward: Callable[[Tensor], AbstractContextManager[None]]


class _HandedOver(BaseException):
    """Ends a loss function. It is no Exception, so that the function's own handlers let it by."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class _Entry:
    """Decides what a call of the model does: it runs the stage, once for each run of the loss function."""

    def __init__(self) -> None:
        self.next_call: Call | None = None
        self.in_step = self.in_stage = False


def _enter_stage(model: nn.Module, call: Call, entry: _Entry, /, *args: Any, **kwargs: Any) -> Any:
    if entry.in_stage:
        return call(*args, **kwargs)
    run, entry.next_call = entry.next_call, None
    if run is None:
        raise ModelError(
            "In a pipeline the loss function must call the model once, not more often."
            if entry.in_step
            else "In a pipeline a rank holds only its stage, so the model cannot be called by itself. "
            "Use engine.train_step and engine.eval_step."
        )
    if asked := next((name for name in LAYER_OUTPUTS if kwargs.get(name) is True), None):
        raise ModelError(
            f"{asked}=True needs all the layers, and a pipeline stage has only some. Leave it out, or use "
            "no pipeline."
        )
    entry.in_stage = True
    try:
        return run(*args, **kwargs)
    finally:
        entry.in_stage = False


def _hand_over(run: Call, /, *args: Any, **kwargs: Any) -> None:
    raise _HandedOver(run(*args, **kwargs))


class _Queue(nn.Module):
    """What torch's schedule calls: each call runs the next micro-batch."""

    def __init__(self) -> None:
        super().__init__()
        self.forwards: deque[Callable[[Tensor], Tensor]] = deque()
        self.backwards: deque[AbstractContextManager[None]] = deque()

    def forward(self, received: Tensor) -> Tensor:
        return self.forwards.popleft()(received)


class Pipeline:
    def __init__(self, stage: Stage, mesh: Mesh, device: torch.device) -> None:
        self.stage, self._mesh, self._device = stage, mesh, device
        self._group = mesh["pipeline"].get_group()
        self._entry, self._queue = _Entry(), _Queue()
        self._schedules: dict[bool, tuple[tuple[int, int, torch.dtype], Call]] = {}
        wrap_call(stage.model, _enter_stage, self._entry)

    def run(self, micro_batches: list[Passes]) -> None:
        """All passes of a step, or only the forward ones where gradients are off."""
        self._entry.in_step = True
        try:
            rounds = -(-len(micro_batches) // (PIPELINE_ROUND * self._mesh.shape.pipeline))
            for number in range(rounds):
                self._run_round(micro_batches[slice(*rank_share(len(micro_batches), rounds, number))])
        finally:
            self._entry.in_step, self._entry.next_call = False, None
            self._queue.backwards.clear()

    def _run_round(self, micro_batches: list[Passes]) -> None:
        shapes, dtype = self._hidden_shapes(micro_batches)
        capacity, step = self._schedule(len(micro_batches), max(map(math.prod, shapes)), dtype)
        self._queue.forwards = deque(
            partial(self._forward, passes, shape, dtype, capacity)
            for passes, shape in zip(micro_batches, shapes, strict=True)
        )
        # The schedule wants an input and a target to cut up. The real samples are in the queue.
        ticks = torch.zeros(len(micro_batches), device=self._device)
        try:
            step(*([ticks] if self.stage.is_first else []), target=ticks if self.stage.is_last else None)
        except RuntimeError as error:
            # torch wraps whatever a stage raises.
            if isinstance(error.__cause__, AccelError):
                raise error.__cause__ from None
            raise

    def _forward(
        self, passes: Passes, shape: torch.Size, dtype: torch.dtype, capacity: int, buffer: Tensor
    ) -> Tensor:
        """Stages exchange flat buffers of one size, which each micro-batch fills as far as it needs."""
        stage = self.stage
        # A copy, since a block may change its input in place.
        run = partial(stage, None if stage.is_first else buffer[: shape.numel()].view(shape).clone())
        if stage.is_last:
            with passes.around_forward():
                result = self._with_model_call(passes, run)
            output = passes.finish(result).reshape(1)
        else:
            hidden = self._until_handed_over(passes, run)
            if hidden.shape != shape:
                raise ModelError(
                    f"A pipeline needs blocks that keep the shape of their input, and these turn "
                    f"{list(shape)} into {list(hidden.shape)}. Name only such blocks in the spec."
                )
            output = F.pad(hidden.to(dtype).flatten(), (0, capacity - hidden.numel()))
        if torch.is_grad_enabled():
            stage.check_graph(output)
            # A stage may have nothing to train.
            output = output if output.requires_grad else output.requires_grad_()
            self._queue.backwards.append(passes.around_backward(output))
        return output

    def _with_model_call(self, passes: Passes, run: Call) -> Any:
        self._entry.next_call = run
        result = passes.forward()
        if self._entry.next_call is not None:
            raise ModelError("In a pipeline the loss function must call the model once. This one did not.")
        return result

    def _until_handed_over(self, passes: Passes, run: Call) -> Tensor:
        with passes.around_forward():
            try:
                self._with_model_call(passes, partial(_hand_over, run))
            except _HandedOver as handed:
                return handed.hidden
        raise ModelError("The loss function caught a BaseException, which a pipeline stage ends it with.")

    def _hidden_shapes(self, micro_batches: list[Passes]) -> tuple[list[torch.Size], torch.dtype]:
        """They differ between micro-batches, and only the first stage's embedding can tell."""
        found = None
        if self.stage.is_first:
            with torch.no_grad():
                states = (self._until_handed_over(passes, self.stage.embed) for passes in micro_batches)
                found = [(hidden.shape, hidden.dtype) for hidden in states], self.stage.block_extras
        found = world.gather_objects(found)[self._mesh.first_stage_rank]
        assert found is not None
        states_found, self.stage.block_extras = found
        return [shape for shape, _ in states_found], states_found[0][1]

    def _schedule(self, count: int, elements: int, dtype: torch.dtype) -> tuple[int, Call]:
        """It is kept, with its buffers, until a micro-batch outgrows them."""
        training = torch.is_grad_enabled()
        if training in self._schedules:
            (kept_count, capacity, kept_dtype), schedule = self._schedules[training]
            if (kept_count, kept_dtype) == (count, dtype) and elements <= capacity:
                return capacity, schedule
        buffer = torch.empty(elements, dtype=dtype, device="meta", requires_grad=training)
        loss = torch.empty(1, device="meta", requires_grad=training)
        scheduled = pipeline_stage(
            self._queue.backwards.popleft if training else nullcontext,
            self._queue,
            self._mesh.stage,
            self._mesh.shape.pipeline,
            self._device,
            input_args=torch.empty(1, device="meta") if self.stage.is_first else buffer,
            output_args=loss if self.stage.is_last else buffer,
            group=self._group,
        )
        schedule = pipeline_schedule(scheduled, count, (lambda loss, _: loss.sum()) if training else None)
        self._schedules[training] = (count, elements, dtype), schedule
        return elements, schedule
