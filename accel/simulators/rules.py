"""How the simulator reports a broken rule: its name, the fix, and the line of the user's code."""

import linecache
import warnings
from collections.abc import Callable
from typing import Any

import torch

from accel.errors import AccelError
from accel.simulators.callers import Place, callers

# The name of the one that is loaded.
simulator = "simulator"


class RuleError(AccelError, RuntimeError):
    """The code would fail, or go wrong, on a real card."""

    broken_rule = explanation = ""


class DeviceMemoryError(RuleError, torch.OutOfMemoryError):
    """The simulated card is full."""


class NumpyError(RuleError, TypeError):
    """Also of the type that torch raises on a real card."""


class CudaError(RuleError, AssertionError):
    """Also of the type that torch raises where it has no CUDA."""


class RuleWarning(UserWarning):
    """The card would carry on, but not as the code says."""


# A rehearsal puts a function here that notes a broken rule, and says whether to go on past it.
listener: Callable[[RuleError], bool] | None = None
# For each file, the warnings that it has had.
_warned: dict[str, dict[Any, Any]] = {}


def broken(rule: str, explanation: str, kind: type[RuleError] = RuleError) -> RuleError:
    places = "".join(
        f"\n  {word} {_describe(place)}" for word, place in zip(("at", "in"), callers(), strict=False)
    )
    error = kind(f"{simulator} rule '{rule}': {explanation}{places}")
    error.broken_rule, error.explanation = rule, explanation
    return error


def refuse(error: RuleError) -> None:
    """Raise it, unless a rehearsal has noted it. The caller then does what the script meant."""
    if not (listener and listener(error)):
        raise error


def warn(rule: str, explanation: str) -> None:
    for place in callers()[:1]:
        registry = _warned.setdefault(place.file, {})
        warnings.warn_explicit(str(broken(rule, explanation)), RuleWarning, *place, registry=registry)


def not_simulated(feature: str) -> RuleError:
    return broken("not-simulated", f"{feature} may work on a card, but the simulator cannot run it.")


def left_on_host(operator: str, tensor: torch.Tensor) -> RuleError:
    return broken(
        "host-tensor",
        f"Expected all tensors to be on the same device, but {operator} got tensors on the device and one of "
        f"shape {list(tensor.shape)} on {tensor.device}. Create it with device=, or move it with "
        ".to(device); a module's own tensor must be a parameter or a buffer to move with it.",
    )


def host_generator(operator: str) -> RuleError:
    return broken(
        "host-generator",
        f"{operator} on the device got a generator on cpu. Create it with torch.Generator(device), or draw "
        "on the host and move the result.",
    )


def _describe(place: Place) -> str:
    return f"{place.file}:{place.line}: {linecache.getline(*place).strip()}".rstrip(": ")
