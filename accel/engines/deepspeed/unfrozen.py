"""Trains parameters that were frozen when ZeRO laid out its partitions, which cannot be laid out again."""

from dataclasses import replace

import torch
from torch import Tensor

from accel.parallel.peers import Peers
from accel.parallel.pieces import Piece


class Unfrozen:
    """Their whole gradients are averaged once a step, as under ddp."""

    def __init__(self, device: torch.device, peers: Peers) -> None:
        self._device, self._peers = device, peers
        # Each one's parameter, its piece, and the values of that piece that the model computes with.
        self._known: dict[str, tuple[Tensor, Piece, Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def add(self, parameter: Tensor, frozen: Piece, device: torch.device) -> Piece:
        """Returns the piece with a master on `device`."""
        values = frozen.master.detach()
        piece = replace(frozen, master=values.to(device, torch.float32, copy=True), trainable=True)
        self._known[piece.name] = parameter, piece, values
        return piece

    def reduce_gradients(self) -> None:
        """Move the parameters' gradients to the masters. Collective."""
        for parameter, piece, _ in self._known.values():
            whole, parameter.grad = parameter.grad, None
            if whole is None:
                whole = torch.zeros(piece.whole_shape, dtype=torch.float32, device=self._device)
            whole = self._peers.mean(whole.float())
            master = piece.master
            master.grad = piece.region.cut(whole).view(master.shape).to(master.device, copy=True)

    def publish(self) -> None:
        for _, piece, values in self._known.values():
            values.copy_(piece.master)
