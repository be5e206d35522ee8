"""One process with the whole model. The engines that keep whole weights on each rank build on it."""

import torch
from torch import Tensor, nn

from accel.checkpoint.region import Region
from accel.engines.base import Engine
from accel.engines.pieces import Piece
from accel.engines.scope import cast_norm_inputs
from accel.engines.updater import StepReport


class SingleEngine(Engine):
    def _place(self) -> list[Piece]:
        source = self._source
        source.materialize(source.shapes, self.hw.device)
        source.move_buffers(self.hw.device)
        pieces = [
            Piece(
                name,
                shape,
                Region(0, source[name].numel()),
                master,
                source[name].requires_grad,
                self.rank == 0,
            )
            for name, master in self._take_masters(list(source.shapes)).items()
            for shape in [source.shapes[name]]
        ]
        self._copies = [(source[p.name], p.master) for p in pieces if p.master is not source[p.name]]
        self._masters = [piece.master for piece in pieces if piece.trainable]
        return pieces

    def _take_masters(self, names: list[str]) -> dict[str, Tensor]:
        """Each parameter's fp32 values. Under fp16-master the model is left with half copies."""
        source = self._source
        masters: dict[str, Tensor] = {name: source[name] for name in names}
        if self.plan.settings.precision != "fp16-master":
            return masters
        cast_norm_inputs(self.model)
        # Batch norm's weights must match its running statistics, which fp16 would spoil.
        wide = set(
            source.names_in(m for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
        )
        for name in names:
            if name not in wide and source[name].is_floating_point():
                exact = source[name].detach()
                source.assign(name, exact.half())
                masters[name] = exact if source[name].requires_grad else source[name]
        return masters

    def _update(self, divisor: float) -> StepReport:
        for parameter, master in self._copies:
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        for master in self._masters:
            if master.grad is not None and master.grad.is_sparse:
                master.grad = master.grad.to_dense()
        report = self._updater.update(divisor)
        self._publish()
        return report

    @torch.no_grad()
    def _publish(self) -> None:
        for parameter, master in self._copies:
            parameter.copy_(master)
