"""Makes every rank hand its gradients to ZeRO 2 and 3 in the same order.

DeepSpeed fills its buckets as gradients arrive and sums them by position. Arrival depends on the graph,
which can depend on the rows, and ranks that differ would silently add up different parameters' gradients.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from accel.backends.deepspeed import whole_shape
from accel.engines.deepspeed.internals import intercept_gradients


class GradientGate:
    """Lets gradients through from the last parameter to the first, holding back any that come early."""

    def __init__(self, zero: Any, parameters: dict[str, nn.Parameter], stage: int) -> None:
        self._parameters = parameters
        self.put_last(())
        self._next = 0
        self._arrived: set[int] = set()
        self._reduce, self._epilogue = intercept_gradients(zero, self._arrive, self._end_pass)
        # Stage 2 also takes the number of the parameter's group, and there is one group.
        self._group = (0,) if stage == 2 else ()

    def put_last(self, names: Collection[str]) -> None:
        """Keep these to the end of the next pass, so that no rank waits for one while another goes on."""
        backwards = list(self._parameters.items())[::-1]
        self._order = [parameter for name, parameter in backwards if name not in names]
        self._last = [parameter for name, parameter in backwards if name in names]

    def _arrive(self, parameter: nn.Parameter, *group: int) -> None:
        self._arrived.add(id(parameter))
        while self._next < len(self._order) and id(self._order[self._next]) in self._arrived:
            self._reduce(self._order[self._next], *self._group)
            self._next += 1

    def _end_pass(self) -> None:
        for parameter in (*self._order[self._next :], *self._last):
            # Another rank may have used what this one did not.
            if id(parameter) not in self._arrived:
                _give_zero_gradient(parameter)
            self._reduce(parameter, *self._group)
        self._next = 0
        self._arrived.clear()
        self._epilogue()


def _give_zero_gradient(parameter: Any) -> None:
    values = parameter.data
    zeros = values.new_zeros(whole_shape(parameter) or values.shape)
    # Under stage 3 the parameter may be empty just now, and torch takes only a gradient of its shape.
    parameter.data = zeros
    parameter.grad = zeros
    parameter.data = values
