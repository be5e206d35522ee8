"""Trying a backend's kernel before the portable form of an operation."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from accel.backends import accelerator_for

Operation = TypeVar("Operation", bound=Callable[..., Tensor])


def dispatched(portable: Operation) -> Operation:
    """Offer each call to the kernel of the same name, on the backend of the first argument's device."""
    name = portable.__name__

    @wraps(portable)
    def operation(first: Tensor, *rest: Any, **options: Any) -> Tensor:
        # The compiler fuses the portable form itself, and cannot see into a kernel.
        if not torch.compiler.is_compiling() and (kernel := accelerator_for(first.device).kernel(name)):
            result = kernel(first, *rest, **options)
            if result is not NotImplemented:
                return result
        return portable(first, *rest, **options)

    return cast(Operation, operation)
