"""Data parallelism through apex's wrapper, where an installed apex still has one."""

from torch import Tensor

from accel.backends import apex
from accel.engines.ddp import LossCarrier
from accel.engines.single import SingleEngine
from accel.parallel.pieces import Piece


class ApexDdpEngine(SingleEngine):
    def _make_trainable(self, names: list[str]) -> list[Piece]:
        raise self._cannot_unfreeze(names, "apex's wrapper reduces the parameters that it began with")

    def _place(self) -> list[Piece]:
        pieces = super()._place()
        settings = self.plan.settings
        message_size = settings.message_size or int(settings.bucket_mb * 2**20 / 4)
        carrier = LossCarrier(self.model)
        self._reducer = apex.distributed_data_parallel(carrier, settings.delay_allreduce, message_size)
        return pieces

    def _backward(self, loss: Tensor, last: bool) -> None:
        if last:
            self._reducer.enable_allreduce()
        else:
            self._reducer.disable_allreduce()
        self._reducer(loss).backward()
