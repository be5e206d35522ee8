"""Notes a broken rule, and does what the script meant, so that one run finds every fault."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from accel.backends.base import Accelerator
from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.watching.frames import Args, Kwargs, direct_caller, expects
from accel.simulators.operators import tensors_in

Call = tuple[Args, Kwargs]

# Some misplaced tensors are refused by the vendor's own code, above the simulator's kernels.
_MISPLACED = re.compile(
    "same device|indices should be either on cpu|should be on the same|type .* should be the same"
)
_NARROWER = {
    "float64": {torch.float64: torch.float32, torch.complex128: torch.complex64},
    "bf16": {torch.bfloat16: torch.float32},
}
_CASTS = {"double": Tensor.float, "bfloat16": Tensor.float}
_MAX_REPAIRS = 3


class Repairs:
    def __init__(self, journal: JournalWriter, hw: Accelerator) -> None:
        self._journal, self._hw = journal, hw

    def note(self, error: Exception) -> bool:
        """Report it and return True, unless the caller is trying the device out and will catch it."""
        if _is_probe(error):
            return False
        rule = _rule_of(error) or "error"
        message = getattr(error, "explanation", None) or str(error).partition("\n")[0]
        if rule == "host-tensor" and not hasattr(error, "explanation"):
            message = f"{message.rstrip('.')}. Move the tensor with .to(device), or create it there."
        self._journal.report("not-simulated" if rule == "not-simulated" else "breaks", rule, message)
        return True

    def call(self, function: Callable[..., Any], call: Call, tries: int = _MAX_REPAIRS) -> Any:
        """The function's result. If no repair works, its first error."""
        try:
            return function(*call[0], **call[1])
        except RuntimeError as error:
            rule = _rule_of(error)
            if not tries or not rule or _is_probe(error):
                raise
            try:
                result = self._repaired(rule, function, call, tries - 1)
            except Exception:
                raise error from None
            self.note(error)
            return result

    def _repaired(self, rule: str, function: Callable[..., Any], call: Call, tries: int) -> Any:
        name = getattr(function, "__name__", "")
        writes_first = name == "__setitem__" or name.startswith("__i") or re.search("[a-z]_$", name)
        if rule in _NARROWER:
            narrowed = tree_map(lambda value: _narrowed(value, _NARROWER[rule]), call)
            return self.call(_CASTS.get(name, function), narrowed, tries)
        if rule == "host-tensor":
            return self.call(
                function, _moved(call, call[0][0].device if writes_first else self._hw.device), tries
            )
        if rule in ("dtype", "not-simulated") and tensors_in(call):
            args, kwargs = _moved(call, "cpu")
            result = function(*args, **kwargs)
            return call[0][0].copy_(args[0]) if writes_first else _moved(result, self._hw.device)
        raise LookupError(rule)


def _is_probe(error: Exception) -> bool:
    """Whether the caller catches the error on purpose. A tensor on the wrong device is never on purpose."""
    return _rule_of(error) != "host-tensor" and expects(direct_caller(), type(error))


def _rule_of(error: Exception) -> str | None:
    return getattr(error, "broken_rule", None) or ("host-tensor" if _MISPLACED.search(str(error)) else None)


def _moved(values: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)


def _narrowed(value: Any, narrower: dict[torch.dtype, torch.dtype]) -> Any:
    if isinstance(value, torch.dtype):
        return narrower.get(value, value)
    if isinstance(value, Tensor):
        return value.to(narrower.get(value.dtype, value.dtype))
    # A NumPy array on its way into torch.tensor.
    is_wide_array = str(getattr(value, "dtype", "")) == "float64" and torch.float64 in narrower
    return value.astype("float32") if is_wide_array else value
