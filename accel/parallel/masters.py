"""The fp32 masters of a rank whose weights no FSDP shards, and the half copies that the model may use."""

from collections.abc import Iterable

import torch
from torch import Tensor

from accel.parallel.dtensors import local_gradient, local_tensor
from accel.parallel.pieces import Piece
from accel.parallel.placement import Placement
from accel.parallel.precision import Precision


class Masters:
    def __init__(self, placement: Placement, precision: Precision, device: torch.device) -> None:
        """Loads the weights onto the device."""
        self._placement, self._state = placement, placement.state
        self._precision, self._device = precision, device
        self._masters: dict[str, Tensor] = {}
        for name in self._state.held:
            self._state.load(name, device, placement.region(name))
            self._take(name)
        self._state.move_buffers(device)
        self._list_pieces()

    def make_trainable(self, names: Iterable[str]) -> None:
        for name in self._state.widen(names, self._precision.half is not None, self._device):
            self._take(name)
        self._list_pieces()

    def take_gradients(self) -> None:
        """Where a master is not the model's own parameter, move the gradient over."""
        for parameter, master in self._apart:
            grad, parameter.grad = local_gradient(parameter), None
            master.grad = None if grad is None else grad.float()

    def publish(self) -> None:
        """Bring the half copies in line with the masters."""
        for parameter, master in self._apart:
            if parameter.dtype != master.dtype:
                local_tensor(parameter).detach().copy_(master)

    def _take(self, name: str) -> None:
        state, copies = self._state, self._precision.copies
        exact = state[name].detach()
        is_copied = copies is not None and exact.is_floating_point()
        if is_copied:
            state.assign(name, exact.to(copies))
        # A frozen weight needs no master beside its copy.
        self._masters[name] = local_tensor(exact if is_copied and name in state.trainable else state[name])

    def _list_pieces(self) -> None:
        self.pieces: list[Piece] = self._placement.pieces(self._masters)
        pairs = ((self._state[piece.name], piece.master) for piece in self.pieces if piece.trainable)
        self._apart = [(parameter, master) for parameter, master in pairs if parameter is not master]
