"""Finds the frame that made a call, and whether it expects the call to fail."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch

from accel.simulators.callers import stack

# The arguments of a torch function or operator.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Between a call such as F.relu(x) and the watcher lie only these modules.
_WRAPPER_MODULES = (
    *("accel.rehearsal.", "accel.simulators.", "accel.backends.redirect.", "torch_npu.utils."),
    "torch_npu._init.",
    *("torch.overrides.", "torch.functional.", "torch.nn.functional.", "torch._tensor.", "torch._ops."),
    *("torch._jit_internal.", "torch._compile.", "torch._dynamo.", "torch.utils._device."),
)
# A `try` of more statements is a catch-all, and not a probe of what the device can do.
_MAX_PROBE_STATEMENTS = 3


def direct_caller(*other_wrappers: str) -> FrameType:
    """The frame that called the torch function that is running now."""
    for frame in stack():
        if not f"{frame.f_globals.get('__name__')}.".startswith(_WRAPPER_MODULES + other_wrappers):
            break
    return frame


def expects(frame: FrameType, error: type[BaseException]) -> bool:
    """Whether the frame's line stands in a `try` that is there to catch this error."""
    for block in _try_blocks(frame.f_code.co_filename):
        if not block.body[0].lineno <= frame.f_lineno <= (block.body[-1].end_lineno or 0):
            continue
        is_probe = len(block.body) <= _MAX_PROBE_STATEMENTS and not any(
            isinstance(node, (ast.For, ast.While)) for node in block.body
        )
        for handler in block.handlers:
            caught = {"Exception"} if handler.type is None else _names_in(handler.type)
            matching = caught & {kind.__name__ for kind in error.__mro__}
            if matching and (is_probe or issubclass(error, ImportError)):
                return not isinstance(handler.body[-1], ast.Raise)
    return False


@cache
def _try_blocks(path: str) -> list[ast.Try]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try)]


def _names_in(expression: ast.expr) -> set[str]:
    return {ast.unparse(each).rpartition(".")[2] for each in getattr(expression, "elts", [expression])}


@contextmanager
def unobserved() -> Iterator[None]:
    """Turn off the modes, autocast and autograd, for the watcher's own arithmetic."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
