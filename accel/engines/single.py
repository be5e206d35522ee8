"""One process with the whole model. The engines that keep whole weights on each rank build on it."""

from torch import Tensor, nn

from accel.checkpoint.region import Region
from accel.engines.base import Engine
from accel.engines.optimizers.updater import StepReport
from accel.parallel.pieces import Piece


class SingleEngine(Engine):
    def _place(self) -> list[Piece]:
        source = self._source
        source.materialize(source.shapes, self.hw.device)
        source.move_buffers(self.hw.device)
        return self._whole_pieces(self._take_masters(list(source.shapes)))

    def _make_trainable(self, names: list[str]) -> list[Piece]:
        widened = self._source.widen(names, self.plan.settings.precision != "fp32", self.hw.device)
        return self._whole_pieces(
            {piece.name: piece.master for piece in self._pieces} | self._take_masters(widened)
        )

    def _whole_pieces(self, masters: dict[str, Tensor]) -> list[Piece]:
        source, trainable = self._source, set(self._source.trainable)
        pieces = [
            Piece(
                name,
                source.shapes[name],
                Region(0, master.numel()),
                master,
                name in trainable,
                self.rank == 0,
            )
            for name, master in masters.items()
        ]
        self._copies = [(source[p.name], p.master) for p in pieces if p.master is not source[p.name]]
        return pieces

    def _take_masters(self, names: list[str]) -> dict[str, Tensor]:
        """Each parameter's fp32 values. Under fp16-master the model is left with half copies."""
        source, trainable = self._source, set(self._source.trainable)
        masters: dict[str, Tensor] = {name: source[name] for name in names}
        if self.plan.settings.precision != "fp16-master":
            return masters
        # Batch norm's weights must match its running statistics, which fp16 would spoil.
        wide = set(
            source.names_in(m for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
        )
        for name in names:
            if name not in wide and source[name].is_floating_point():
                exact = source[name].detach()
                source.assign(name, exact.half())
                masters[name] = exact if name in trainable else source[name]
        return masters

    def _update(self, divisor: float) -> StepReport:
        for parameter, master in self._copies:
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        report = self._updater.update(divisor)
        self._publish()
        return report

    def _publish(self) -> None:
        for parameter, master in self._copies:
            parameter.detach().copy_(master.detach())
