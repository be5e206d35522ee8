"""`torch.compile` on a simulated card: it traces forward and backward as usual, and no code is generated."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from accel.simulators import operators
from accel.simulators.card import CARD


def run_graphs_eagerly() -> None:
    wrapper = torch._TorchCompileInductorWrapper
    generate_code = wrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if not any(
            isinstance(value, torch.Tensor) and value.device.type == CARD.device_type for value in values
        ):
            return generate_code(self, graph, inputs, **options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    wrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]
    # After a graph break the tracer would follow a call into the simulator's kernels, which are Python.
    skip = eval_frame._FrameAction.SKIP
    for factory in (operators.kernel, operators.copy_kernel):
        for code in filter(inspect.iscode, factory.__code__.co_consts):
            eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
