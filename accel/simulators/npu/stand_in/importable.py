"""The stand-in under the name `torch_npu`, for scripts that were written for the card."""

import sys
from types import ModuleType
from typing import NoReturn

from accel.backends.autoload import SIMULATED_ORIGIN
from accel.simulators.npu.stand_in import vendor
from accel.simulators.rules import not_simulated

_SUBMODULES = {"npu": vendor.npu, "npu.amp": vendor.npu.amp, "optim": vendor.optim}


def fill(module: ModuleType) -> None:
    vars(module).update({name: getattr(vendor, name) for name in (*vendor.__all__, "__version__")})
    vars(module).update(__getattr__=_missing, __file__=vendor.__file__)
    sys.modules.update({f"torch_npu.{name}": submodule for name, submodule in _SUBMODULES.items()})
    sys.modules["torch_npu.contrib"] = vars(module)["contrib"] = _contrib()


def _contrib() -> ModuleType:
    """`from torch_npu.contrib import transfer_to_npu` sends CUDA calls to the card as it is imported."""
    contrib = ModuleType("torch_npu.contrib")

    def load(name: str) -> object:
        if name != "transfer_to_npu":
            _missing(f"contrib.{name}" if not name.startswith("_") else name)
        from accel.backends.redirect import redirect_cuda

        vars(contrib)[name] = redirection = redirect_cuda("sim-npu")
        return redirection

    vars(contrib)["__getattr__"] = load
    return contrib


def withdraw() -> None:
    """Undo an import of the stand-in, so that no library finds it later."""
    spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
    if spec is not None and spec.origin == SIMULATED_ORIGIN:
        if redirection := vars(sys.modules["torch_npu.contrib"]).get("transfer_to_npu"):
            redirection.undo()
        for name in ("torch_npu", "torch_npu.contrib", *(f"torch_npu.{name}" for name in _SUBMODULES)):
            sys.modules.pop(name, None)


def _missing(name: str) -> NoReturn:
    raise AttributeError(name if name.startswith("_") else str(not_simulated(f"torch_npu.{name}")))
