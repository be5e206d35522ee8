"""Several engines in one script, where one's loss passes through another's model, as in a GAN."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from torch import Tensor

from accel.torch_internals import without_gradient_hooks

if TYPE_CHECKING:
    from accel.engines.base import Engine

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
# Engines whose weights the next backward pass may gather. They are in order of call and kept alive, because
# all ranks must have the same list.
_in_graph: list["Engine"] = []


def register(engine: "Engine") -> None:
    _engines.add(engine)


def note_forward(engine: "Engine") -> None:
    if engine not in _in_graph:
        _in_graph.append(engine)


@contextmanager
def backward_of(engine: "Engine", loss: Tensor) -> Iterator[None]:
    """Inside, only this engine's parameters take gradients."""
    involved = [engine, *(other for other in _in_graph if other is not engine)]
    _in_graph.clear()
    others = [other for other in _engines if other.model is not engine.model]
    own = set(map(id, engine._gradient_takers())) if others else ()
    takers = (parameter for other in others for parameter in other._gradient_takers())
    foreign = list({id(one): one for one in takers if one.requires_grad and id(one) not in own}.values())
    try:
        for parameter in foreign:
            parameter.requires_grad = False
        # torch would run those hooks even so, and ZeRO would take that for a backward pass of its own.
        with without_gradient_hooks(foreign) if foreign else nullcontext():
            for each in involved:
                each._before_backward(loss)
            yield
            for each in involved:
                each._after_backward()
    finally:
        for parameter in foreign:
            parameter.requires_grad = True
