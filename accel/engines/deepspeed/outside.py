"""Finds a parameter that a loss used outside any call of a module.

ZeRO 3 keeps a parameter empty there, so a penalty such as `weight.square().sum()` would silently be 0.
"""

import math
from typing import Any

import torch
from torch import Tensor

from accel.errors import ModelError
from accel.parallel.calls import in_backward
from accel.parallel.state import ModelState
from accel.parallel.usage import graph_nodes
from accel.torch_internals import next_node_number, node_number


class OutsideUse:
    def __init__(self, state: ModelState) -> None:
        self._names = {id(state[name]): name for name in state.shapes}
        # Autograd numbers its nodes in order. These are the numbers made during each outermost call.
        self._spans: list[list[float]] = []
        self._depth = 0
        for module in state.model.modules():
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def check(self, loss: Tensor) -> None:
        for node in graph_nodes(loss):
            used = [
                id(earlier.variable) for earlier, _ in node.next_functions if hasattr(earlier, "variable")
            ]
            name = next((self._names[key] for key in used if key in self._names), None)
            if name and not any(start <= node_number(node) < stop for start, stop in self._spans):
                raise ModelError(
                    f"{name} was used outside the model's forward, where ZeRO 3 keeps it empty. Compute that "
                    "term in the forward of the module that owns it, or use zero=2."
                )

    def forget(self) -> None:
        self._spans, self._depth = [], 0

    @torch.compiler.disable
    def _enter(self, *_: Any) -> None:
        if not self._depth and torch.is_grad_enabled() and not in_backward():
            self._spans.append([next_node_number(), math.inf])
        self._depth += 1

    @torch.compiler.disable
    def _leave(self, *_: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth and self._spans and self._spans[-1][1] == math.inf:
            self._spans[-1][1] = next_node_number()
