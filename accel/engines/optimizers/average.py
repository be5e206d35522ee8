"""An exponential moving average of an engine's weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accel.engines.saving import weights
from accel.errors import SettingsError
from accel.parallel.pieces import Piece

if TYPE_CHECKING:
    from accel.engines.base import Engine


class MovingAverage:
    """After each update, `average += (1 - decay) * (weight - average)`.

    It starts at the weights of the moment. Buffers and frozen weights are the model's own.
    """

    def __init__(self, engine: "Engine", decay: float) -> None:
        if not 0 <= decay <= 1:
            raise SettingsError(f"An average's decay is from 0 to 1, such as 0.999, not {decay}.")
        self.engine, self.decay = engine, decay
        self._averages: dict[str, Tensor] = {}
        self._start_missing()

    def state_dict(self) -> dict[str, Any]:
        """As the engine's, with the averages in place of the weights. Collective."""
        engine = self.engine
        return weights.whole_weights(engine._placement, self._pieces(), engine._sharded)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model computes with the averages. Collective."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _start_missing(self) -> None:
        for piece in self.engine._updater.pieces:
            if piece.name not in self._averages:
                self._averages[piece.name] = piece.master.detach().clone()

    def _pieces(self) -> list[Piece]:
        """The engine's pieces, each trainable one with its average."""
        return [
            replace(piece, master=self._averages.get(piece.name, piece.master))
            for piece in self.engine._pieces
        ]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(self._averages[piece.name], piece.master) for piece in self.engine._updater.pieces]

    @torch.no_grad()
    def _update(self, skip: Tensor | None) -> None:
        """`skip` is a 0-d boolean on the device, true if the step was not taken."""
        if pairs := [pair for pair in self._pairs() if pair[0].numel()]:
            averages, masters = map(list, zip(*pairs, strict=True))
            if skip is None:
                torch._foreach_lerp_(averages, masters, 1 - self.decay)
            else:
                torch._foreach_lerp_(averages, masters, [~skip * (1 - self.decay)] * len(masters))

    @torch.no_grad()
    def _swap(self) -> None:
        self.engine._weight_edits.carry_over()
        for average, master in self._pairs():
            held = master.clone()
            master.copy_(average)
            average.copy_(held)
        self.engine._set_weights()
