"""How the simulator reports a broken rule: its name, the fix, and the line of the user's code."""

import linecache
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from accel.errors import AccelError
from accel.simulators.packages import cache_folder

_PLUMBING = (f"{Path(__file__).parent}/", f"{Path(torch.__file__).parent}/", f"{cache_folder()}/", "<frozen")
_LIBRARIES = (
    str(Path(__file__).parents[1]) + "/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
)

# The name of the one that is loaded.
simulator = "simulator"


class RuleError(AccelError, RuntimeError):
    """The code would fail, or go wrong, on a real card."""


class DeviceMemoryError(RuleError, torch.OutOfMemoryError):
    """The simulated card is full."""


class NumpyError(RuleError, TypeError):
    """Also of the type that torch raises on a real card."""


class CudaError(RuleError, AssertionError):
    """Also of the type that torch raises where it has no CUDA."""


class RuleWarning(UserWarning):
    """The card would carry on, but not as the code says."""


def broken(rule: str, explanation: str, kind: type[RuleError] = RuleError) -> RuleError:
    frames = _callers()
    places = [f"\n  at {_describe(frames[0])}"] if frames else []
    places += [f"\n  in {_describe(frame)}" for frame in frames[1:]]
    return kind(f"{simulator} rule '{rule}': {explanation}{''.join(places)}")


def warn(rule: str, explanation: str) -> None:
    for frame in _callers()[:1]:
        warnings.warn_explicit(
            str(broken(rule, explanation)),
            RuleWarning,
            frame.f_code.co_filename,
            frame.f_lineno,
            registry=frame.f_globals.setdefault("__warningregistry__", {}),
        )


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


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _callers() -> list[FrameType]:
    """The user's innermost line, then the line of a library that it led to, if there is one."""
    frames = [frame for frame in stack() if not frame.f_code.co_filename.startswith(_PLUMBING)]
    own = next((frame for frame in frames if not _is_library(frame.f_code.co_filename)), None)
    return frames[:1] if own is None or own is frames[0] else [own, frames[0]]


def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "site-packages" in path


def _describe(frame: FrameType) -> str:
    path, line = frame.f_code.co_filename, frame.f_lineno
    return f"{path}:{line}: {linecache.getline(path, line).strip()}".rstrip(": ")
