"""A pipeline stage: a module with only this rank's part of the model, from hidden states to hidden states.

The model's own `forward` runs on every stage, so each derives the same masks and positions from the same
arguments. Where another stage's module was, a stand-in without parameters takes its place.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel.errors import AccelError, ModelError
from accel.parallel.calls import in_backward
from accel.parallel.parts import Place
from accel.parallel.recompute import scratch_statistics
from accel.parallel.state import ModelState
from accel.parallel.usage import graph_leaves


@dataclass(frozen=True)
class StageMap:
    """Which stages hold each module, parameter and buffer."""

    state: ModelState
    # Each stage's blocks.
    blocks: Sequence[range]

    def holders(self, *paths: str) -> tuple[int, ...]:
        """The stages that hold any of these, such as the names of one tied parameter."""
        places = map(self.state.parts.place_of, paths)
        return tuple(sorted({stage for place in places for stage in self._stages_at(place)}))

    def _stages_at(self, place: Place) -> Sequence[int]:
        stages = range(len(self.blocks))
        if place is None or len(stages) == 1:
            return stages
        if isinstance(place, str):
            return stages[:1] if place == "first" else stages[-1:]
        return [stage for stage in stages if place in self.blocks[stage]]


class StandIn(nn.Module):
    """Takes the place of a module that another stage holds."""

    def __init__(self, absent: nn.Module, answer: Callable[..., Any]) -> None:
        super().__init__()
        # Not as a child, whose parameters would be this stage's.
        vars(self).update(_absent=absent, _answer=answer)

    def __getattr__(self, name: str) -> Any:
        # A model may ask a block for its kind of attention, or a table for its weight's dtype.
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._absent, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{type(self._absent).__name__} of another stage"


class Stage(nn.Module):
    def __init__(self, stages: StageMap, index: int) -> None:
        """Takes the other stages' modules out of the model, in place."""
        super().__init__()
        state, blocks = stages.state, stages.blocks[index]
        self.model = state.model
        self.is_first, self.is_last = index == 0, index == len(stages.blocks) - 1
        # For each further member of a block's output, whether it is a tensor. None if that is no tuple.
        self.block_extras: list[bool] | None = None
        self._headless = state.spec.headless
        self._own_blocks = state.parts.blocks[blocks.start : blocks.stop]
        self._received = self._unknown = self._hidden = torch.empty(0, device="cpu")
        self._was_checked = self._has_run_a_block = False

        for path, place in state.parts.places.items():
            if index not in stages.holders(path):
                absent = self.model.get_submodule(path)
                self._put(path, StandIn(absent, self._answer_at(place, blocks)))
        state.hold_only(lambda path: index in stages.holders(path))
        if not self.is_last:
            self.model.get_submodule(self._own_blocks[-1]).register_forward_hook(self._note_output)

    def forward(self, received: Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
        """From the hidden states of the stage before, those after this stage's blocks.

        The other arguments are the model's. The first stage receives None, and the last returns the model's
        own output.
        """
        if received is not None:
            self._received = received
            self._unknown = received.new_zeros((), requires_grad=received.requires_grad)
        try:
            return self.model(*args, **kwargs) if self.is_last else self._run_headless(args, kwargs)
        finally:
            self._received = self._hidden = self._unknown

    @torch.no_grad()
    def embed(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """On the first stage, the hidden states that the first block would get."""
        kept = {path: self.model.get_submodule(path) for path in self._own_blocks}
        with scratch_statistics(self.model):
            if not self._has_run_a_block:
                self._run_headless(args, kwargs)  # The stand-ins learn what a block returns.
            for path, block in kept.items():
                self._put(
                    path, StandIn(block, self._note_input if path == self._own_blocks[0] else self._skip)
                )
            try:
                # Tensor ranks may still be summing it, and the copy waits for that.
                return self._run_headless(args, kwargs).clone()
            finally:
                for path, block in kept.items():
                    self._put(path, block)

    def check_graph(self, output: Tensor) -> None:
        """Refuse, at the first training pass, a model whose stage needs more than the hidden states."""
        if self._was_checked or not output.requires_grad:
            return
        self._was_checked = True
        if any(leaf is self._unknown or leaf.is_meta for leaf in graph_leaves(output)):
            raise ModelError(
                "The model cannot be pipelined: besides the output of the block before, a later part uses a "
                "result or a weight of another stage, as a skip connection around blocks does. Leave the "
                "module out of the spec's first_stage and last_stage, or use no pipeline."
            )

    def _run_headless(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        args, kwargs = _overridden(self.model, args, kwargs, self._headless)
        self._hidden = before = self._unknown
        with self._explaining(lambda: self._hidden is not before):
            self.model(*args, **kwargs)
        if self._hidden is before:
            raise ModelError(f"The model did not call {self._own_blocks[-1]}, which a pipeline stage needs.")
        hidden, self._hidden = self._hidden, before
        return hidden

    @contextmanager
    def _explaining(self, blocks_are_done: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, AccelError) or not blocks_are_done():
                raise
            raise ModelError(
                "The model failed after its blocks on a pipeline stage without the head, where the spec's "
                "last_stage modules pass their input through. If it computes a loss from an argument, name "
                'that in the spec, as in headless={"targets": None}.'
            ) from error

    def _answer_at(self, place: Place, own: range) -> Callable[..., Any]:
        if isinstance(place, int):
            return self._give_received if place == own.start - 1 else self._skip
        return self._give_unknown if place == "first" else _first_argument

    def _give_unknown(self, *args: Any, **kwargs: Any) -> Tensor:
        """Zeros in the shape of the hidden states, which `check_graph` can recognise."""
        return self._unknown.expand(self._received.shape)

    def _give_received(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_block_output(self._received)

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_block_output(_first_argument(*args, **kwargs))

    def _note_input(self, *args: Any, **kwargs: Any) -> Any:
        self._hidden = _first_argument(*args, **kwargs)
        return self._as_block_output(self._hidden)

    @torch.compiler.disable
    def _note_output(self, block: nn.Module, args: Any, output: Any) -> None:
        if not in_backward():
            is_tuple, self._has_run_a_block = isinstance(output, tuple), True
            self._hidden = output[0] if is_tuple else output
            self.block_extras = [isinstance(extra, Tensor) for extra in output[1:]] if is_tuple else None

    def _as_block_output(self, hidden: Tensor) -> Any:
        if self.block_extras is None:
            return hidden
        return hidden, *(self._unknown if is_tensor else None for is_tensor in self.block_extras)

    def _put(self, path: str, module: nn.Module) -> None:
        parent, _, name = path.rpartition(".")
        self.model.get_submodule(parent).register_module(name, module)


def _first_argument(*args: Any, **kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())))


def _overridden(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], values: Any
) -> tuple[list[Any], dict[str, Any]]:
    """The call with these arguments replaced, whether they were given by position or by name."""
    args, kwargs = list(args), dict(kwargs)
    positional = list(inspect.signature(model.forward).parameters)[: len(args)]
    for name, value in values.items():
        if name in positional:
            args[positional.index(name)] = value
        elif name in kwargs or value is not None:
            kwargs[name] = value
    return args, kwargs
