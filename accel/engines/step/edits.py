"""What a script writes into weights and gradients, where those are not the tensors that the update uses."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from accel.backends.ranks import current_ranks
from accel.errors import ModelError
from accel.parallel.pieces import Piece
from accel.torch_internals import version

log = logging.getLogger("accel")
_NO_NORMS = torch.empty(0, device="cpu")


class WeightEdits:
    """Carries a clamp or a `load_state_dict` over to the masters, which would otherwise overwrite it."""

    def __init__(self, copies: Sequence[tuple[Tensor, Piece]], kept_empty: bool) -> None:
        """`copies` pairs each parameter with this rank's piece of its master."""
        self._copies, self._kept_empty = copies, kept_empty
        self.remember()

    def remember(self) -> None:
        """From now on, any change to the parameters is the script's."""
        self._versions = [version(parameter) for parameter, _ in self._copies]
        # A write through `.data` leaves the version as it was, and shows in the norm.
        whole = [] if self._kept_empty else [parameter.detach() for parameter, _ in self._copies]
        norms = [torch.linalg.vector_norm(parameter, dtype=torch.float32) for parameter in whole]
        self._norms = torch.stack(norms) if norms else _NO_NORMS

    def carry_over(self) -> None:
        if not self._copies:
            return
        versions, norms = self._versions, self._norms
        self.remember()
        moved = [False] * len(versions) if self._kept_empty else (norms != self._norms).tolist()
        for (parameter, piece), before, has_moved in zip(self._copies, versions, moved, strict=True):
            if version(parameter) == before and not has_moved:
                continue
            if self._kept_empty:
                raise ModelError(
                    f"The script wrote into {piece.name}, which ZeRO 3 keeps empty between passes, so the "
                    'write is lost. Use zero=2 or engine="fsdp".'
                )
            master = piece.master.detach()
            values = piece.region.cut(parameter.detach()).view(master.shape).to(master.device)
            # An element that was left alone keeps the digits that only its master has.
            master.copy_(torch.where(values == master.to(values.dtype), master, values.float()))


class GradientEdits:
    """Warns once if a script changes gradients that are scaled, or that are not yet the whole batch's."""

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int]] = []
        self._decoy_owner: Tensor | None = None
        self._has_warned = False

    def watch(self, parameters: Iterable[Tensor], engine_took_them: bool) -> None:
        if self._has_warned:
            return
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if engine_took_them and trainable and all(parameter.grad is None for parameter in trainable):
            # Clipping would find nothing to change, and leave no trace.
            self._decoy_owner = min(trainable, key=Tensor.numel)
            self._decoy_owner.grad = torch.zeros_like(self._decoy_owner)
        self._watched = [(one.grad, version(one.grad)) for one in trainable if one.grad is not None]

    def check(self) -> None:
        cleared = self._decoy_owner is not None and self._decoy_owner.grad is None
        if cleared or any(version(gradient) != before for gradient, before in self._watched):
            self._has_warned = True
            if current_ranks().rank == 0:
                log.warning(
                    "The script changed gradients that are still scaled, sharded or not yet reduced, so the "
                    "result is not that of a plain loop. In place of clip_grad_norm_, pass clip= to "
                    "accel.prepare."
                )
        if self._decoy_owner is not None:
            self._decoy_owner.grad = None
        self._watched, self._decoy_owner = [], None
