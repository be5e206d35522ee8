"""Trying a backend's kernel before the portable form of an operation."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from accel.backends import accelerator_for

Operation = TypeVar("Operation", bound=Callable[..., Tensor])


def dispatched(portable: Operation) -> Operation:
    """Offer each call to the kernel of the same name, on the backend of the first argument's device."""
    name, signature = portable.__name__, inspect.signature(portable)

    @wraps(portable)
    def operation(*arguments: Any, **options: Any) -> Tensor:
        # The compiler fuses the portable form itself, and cannot see into a kernel.
        if torch.compiler.is_compiling():
            return portable(*arguments, **options)
        if options:
            # A kernel may have other names for its arguments.
            bound = signature.bind(*arguments, **options)
            arguments, options = bound.args, bound.kwargs
        if arguments and (kernel := accelerator_for(arguments[0].device).kernel(name)):
            result = kernel(*arguments, **options)
            if result is not NotImplemented:
                return result
        return portable(*arguments, **options)

    return cast(Operation, operation)
