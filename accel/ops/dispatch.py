"""Trying a backend's kernel before the portable form of an operation."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from accel.backends import accelerator_for, kernel_checks
from accel.backends.base import Accelerator
from accel.ops.trials import OPERATION_TRIALS

Operation = TypeVar("Operation", bound=Callable[..., Tensor])

kernel_checks.TRIALS.update(OPERATION_TRIALS)


def kernel_for(name: str, like: Tensor) -> Callable[..., Any] | None:
    """The backend's kernel for tensors like this one, unless it is switched off or has failed its check."""
    hw, tracing = accelerator_for(like.device), torch.compiler.is_compiling()
    # On the host, the compiler's own code for the portable form is as good as a kernel that splits its graph.
    if tracing and hw.capabilities.host_memory and not hw.capabilities.traceable_kernels:
        return None
    kernel = hw.kernel(name)
    if kernel is None or not kernel_checks.may_use(hw, name, like.device, like.dtype):
        return None
    return torch.compiler.disable(kernel) if tracing and not hw.capabilities.traceable_kernels else kernel


def check_kernels(hw: Accelerator, dtypes: list[torch.dtype]) -> dict[str, str]:
    """Run the checks now, so that no step waits for one. Returns why each dropped kernel was dropped."""
    for name in sorted(hw.capabilities.fused_kernels | hw.capabilities.attention_kernels):
        for dtype in dtypes:
            kernel_checks.may_use(hw, name, hw.device, dtype)
    return kernel_checks.dropped(hw)


def dispatched(portable: Operation) -> Operation:
    """Offer each call to the kernel of the same name, on the backend of the first argument's device."""
    name, names = portable.__name__, tuple(inspect.signature(portable).parameters)

    @wraps(portable)
    def operation(*arguments: Any, **options: Any) -> Tensor:
        # A kernel may have other names for its arguments.
        while options and len(arguments) < len(names) and names[len(arguments)] in options:
            arguments = (*arguments, options.pop(names[len(arguments)]))
        if arguments and not options and (kernel := kernel_for(name, arguments[0])):
            result = kernel(*arguments)
            if result is not NotImplemented:
                return result
        return portable(*arguments, **options)

    return cast(Operation, operation)
