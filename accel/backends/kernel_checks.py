"""Whether a backend's kernel may run: kernels are switched on, and it has matched its reference."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from accel.backends.selection import accelerator_for

if TYPE_CHECKING:
    from accel.backends.base import Accelerator

Function = TypeVar("Function", bound=Callable[..., object])
# Runs a kernel and its reference on a small input, and raises if they differ.
Trial = Callable[["Accelerator", torch.device, torch.dtype], None]
# By the kernel's name. The module that defines a reference adds its trial.
TRIALS: dict[str, Trial] = {}

# The largest error, as a share of the largest value. That of fp32 leaves room for TF32.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


@dataclass
class Policy:
    # The setting `kernels` of the engine that is running.
    enabled: bool = True
    # Off where a kernel's own result is wanted, as in the conformance suite, or where none is computed.
    checked: bool = True
    # A rehearsal sets this, so that attention's dropout draws in the same shapes on every backend.
    portable_dropout: bool = False


POLICY = Policy()
# For each kernel that has been tried on a device in a dtype, why it failed, or None.
_outcomes: WeakKeyDictionary["Accelerator", dict[tuple[str, torch.device, torch.dtype], str | None]]
_outcomes = WeakKeyDictionary()


@contextmanager
def kernels_enabled(enabled: bool) -> Iterator[None]:
    """With False, every operation inside takes its portable form."""
    before, POLICY.enabled = POLICY.enabled, enabled
    try:
        yield
    finally:
        POLICY.enabled = before


@contextmanager
def unchecked() -> Iterator[None]:
    """Inside, every kernel runs, whatever its trial would say."""
    before, POLICY.checked = POLICY.checked, False
    try:
        yield
    finally:
        POLICY.checked = before


def may_use(hw: "Accelerator", name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """The first call for a device and dtype runs the kernel's trial, and warns if that fails."""
    if not POLICY.enabled:
        return False
    if torch.compiler.is_compiling():
        return _passes_while_tracing(name, device, dtype)
    return _passes(hw, name, device, dtype)


def dropped(hw: "Accelerator") -> dict[str, str]:
    """The kernels that have failed a trial, each with the reason."""
    return {name: reason for (name, _, _), reason in _outcomes.get(hw, {}).items() if reason}


def forget(hw: "Accelerator") -> None:
    """Try each kernel again, because the backend now runs other code for it."""
    _outcomes.pop(hw, None)


def constant_while_tracing(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would spend seconds importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_while_tracing
def _passes_while_tracing(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    return _passes(accelerator_for(device), name, device, dtype)


def _passes(hw: "Accelerator", name: str, device: torch.device, dtype: torch.dtype) -> bool:
    if not POLICY.checked:
        return True
    outcomes, key = _outcomes.setdefault(hw, {}), (name, device, dtype)
    if key not in outcomes:
        if name not in TRIALS or dtype not in _TOLERANCE or device.type != hw.device_type:
            return True
        # A new thread is outside the caller's autocast, inference mode, dispatch modes and checkpointing.
        with ThreadPoolExecutor(1) as thread:
            outcomes[key] = thread.submit(_why_it_fails, hw, TRIALS[name], device, dtype).result()
        if outcomes[key]:
            warnings.warn(
                f"The {hw.name} backend's {name} kernel failed its check in {dtype} on {device}: "
                f"{outcomes[key]}. accel computes that operation without the kernel, which may be slower.",
                stacklevel=2,
            )
    return outcomes[key] is None


def _why_it_fails(hw: "Accelerator", trial: Trial, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        if device.index is not None:
            hw.set_device(device.index)
        # The caller may be autograd's own thread for this device, which is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False):
            trial(hw, device, dtype)
    except _Differs as error:
        return str(error)
    except Exception as error:  # A vendor's kernel can fail in any way.
        if hw.is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"it raised {type(error).__name__}: {first_line}"
    return None


class _Differs(Exception):
    pass


def noise(*shape: int, seed: int) -> Tensor:
    """Normal values that leave the global generators alone."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def compare(
    kernel: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    device: torch.device,
    dtype: torch.dtype,
    gradients: bool = True,
) -> None:
    """Raise unless `kernel` on the device gives the result and gradients of `reference` on the host in fp32.

    A kernel that declines the inputs passes.
    """
    placed = [tensor.to(dtype).to(device, copy=True).requires_grad_(gradients) for tensor in inputs]
    exact = [tensor.to(dtype).to(torch.float32, copy=True).requires_grad_(gradients) for tensor in inputs]
    if (result := kernel(*placed)) is NotImplemented:
        return
    found, expected = [result], [reference(*exact)]
    if result.shape != expected[0].shape:
        raise _Differs(f"its result has shape {list(result.shape)}, not {list(expected[0].shape)}")
    if gradients:
        upstream = noise(*result.shape, seed=0).to(result.dtype)
        found += torch.autograd.grad(result, placed, upstream.to(device, copy=True))
        expected += torch.autograd.grad(expected[0], exact, upstream.float())
    for number, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        error = float(
            (actual.detach().cpu().float() - wanted.detach()).abs().max() / wanted.detach().abs().max()
        )
        if not error <= _TOLERANCE[dtype]:
            what = f"the gradient of its input {number}" if number else "its result"
            raise _Differs(f"{what} differs from the reference by {error:.2g} of the largest value")
