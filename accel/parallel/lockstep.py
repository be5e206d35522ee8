"""Keeps ranks together where a model's path depends on its samples.

A sharding engine gathers a module's weights when it is called, and batch norm sums over the ranks. Both pair
up by order alone, so ranks that took different branches would silently mix up different tensors. Here each
rank first says where it is. Weights that only some ranks need are then held whole on all, to the end of the
pass. Any other difference stops the run.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from accel.errors import ModelError
from accel.parallel.calls import in_backward
from accel.parallel.peers import Peers

log = logging.getLogger("accel")
_END = -1


class Weights(Protocol):
    """The parameters that an engine gathers as one. Both methods are collective."""

    names: list[str]

    def hold(self) -> None:
        """Gather them, and communicate nothing more for them until `release`."""

    def release(self) -> None: ...


@dataclass(frozen=True)
class _Point:
    description: str
    # Whether a rank could arrive here in the pass that is ending.
    is_live: Callable[[], bool]
    weights: Weights | None


class Lockstep:
    def __init__(self, enabled: bool, model_id: int, peers: Peers) -> None:
        """`model_id` is equal on all ranks, and tells this model from another engine's."""
        self.enabled, self._model_id, self._peers = enabled, model_id, peers
        self._points: list[_Point] = []
        self._held: list[int] = []
        # Those that were held in a forward pass of this step, which the backward pass must hold again.
        self._uneven: set[int] = set()
        self._has_warned = False

    def add(
        self, description: str, is_live: Callable[[], bool] = lambda: True, weights: Weights | None = None
    ) -> Callable[..., None]:
        """Returns what a rank calls, as a hook if it likes, before it communicates at this point."""
        number = len(self._points)
        self._points.append(_Point(description, is_live, weights))
        return torch.compiler.disable(lambda *_: self._arrive(number))

    def end_forward(self) -> None:
        if self.enabled and any(point.is_live() for point in self._points):
            self._arrive(_END)
            self.release()

    def hold_for_backward(self, wanted: Callable[[Weights], bool]) -> list[Weights]:
        """Hold what the forward passes held, and whatever else is `wanted`. Returns them all."""
        held = []
        for number, point in enumerate(self._points):
            if point.weights and (number in self._uneven or wanted(point.weights)):
                self._hold(number, point.weights)
                held.append(point.weights)
        return held

    def release(self) -> None:
        while self._held:
            weights = self._points[self._held.pop()].weights
            assert weights is not None
            weights.release()

    def end_step(self) -> None:
        self._uneven.clear()

    def _arrive(self, number: int) -> None:
        while self.enabled and number not in self._held and not in_backward():
            reports = self._peers.gather_numbers(self._model_id, number)
            everyone = [(int(model), int(at)) for model, at in reports]
            if len(set(everyone)) == 1:
                return
            if any(model != self._model_id for model, _ in everyone):
                raise ModelError("The ranks called different prepared models. Call each one on every rank.")
            places = [at for _, at in everyone]
            gathers = {at: self._points[at].weights for at in sorted(set(places) - {_END})}
            if not any(gathers.values()):
                self.release()
                raise self._parted(places)
            for at, weights in gathers.items():
                if weights:
                    self._hold(at, weights)

    def _hold(self, number: int, weights: Weights) -> None:
        if number not in self._held:
            weights.hold()
            self._held.append(number)
        if torch.is_grad_enabled():
            self._uneven.add(number)
        if weights.names and not self._has_warned and self._peers.index == 0:
            self._has_warned = True
            log.warning(
                "Only some ranks use %s. In a pass where that happens, every rank holds such weights whole, "
                "which takes more memory than the plan says.",
                self._points[number].description,
            )

    def _parted(self, places: list[int]) -> ModelError:
        other = next(rank for rank, at in enumerate(places) if at != places[0])
        first, second = (
            "the end of the pass" if at == _END else self._points[at].description
            for at in (places[0], places[other])
        )
        ranks = self._peers.ranks
        return ModelError(
            f"The ranks took different paths: rank {ranks[0]} reached {first} and rank {ranks[other]} "
            f"reached {second}, and all ranks must reach those together. Call it on every rank, with no "
            "samples if need be, or use LayerNorm or GroupNorm in a branch that depends on the data."
        )
