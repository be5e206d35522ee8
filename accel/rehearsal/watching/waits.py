"""Finds the lines at which the host waits for the device between a forward pass and its optimizer step."""

from collections import Counter, defaultdict
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.watching.frames import Args, Kwargs, direct_caller
from accel.simulators.callers import Place, callers, is_plumbing, is_users
from accel.simulators.operators import tensors_in

_READ = "reads a value (as in .item(), float(x) or `if x`)"
_SIZED = "needs the device's values to size its result"
_COPY = "copies a tensor to the host"
_WAITING = {
    "__repr__": "prints a tensor",
    **dict.fromkeys(("_local_scalar_dense", "equal", "is_nonzero"), _READ),
    **dict.fromkeys(
        ("nonzero", "masked_select", "bincount", "unique_consecutive", "unique_dim", "_unique2"), _SIZED
    ),
}


class HostWaits:
    def __init__(self, journal: JournalWriter, hw: Accelerator, running_modules: list[str]) -> None:
        self._journal, self._device_type, self._running_modules = journal, hw.device_type, running_modules
        self.in_step = False
        self._steps = 0
        self._pending: Counter[tuple[tuple[Place, ...], str]] = Counter()
        # For each line and cause, its waits in each step that had any.
        self._seen: defaultdict[tuple[tuple[Place, ...], str], list[int]] = defaultdict(list)
        module = getattr(torch, hw.device_type)
        synchronize = module.synchronize

        @wraps(synchronize)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._note("synchronizes", direct_caller("accel.backends."))
            return synchronize(*args, **kwargs)

        module.synchronize = watched

    def check(self, name: str, args: Args, kwargs: Kwargs) -> None:
        if self.in_step and (cause := self._cause(name, args, kwargs)):
            self._note(cause, direct_caller())

    def forget_pending(self) -> None:
        self._pending.clear()

    def end_step(self) -> None:
        for wait, count in self._pending.items():
            self._seen[wait].append(count)
        self._pending.clear()
        self.in_step, self._steps = False, self._steps + 1

    def report(self) -> None:
        """Report waits that recur. One that happens in a single step is an occasional check or log line."""
        for (places, cause), counts in list(self._seen.items()):
            message = (
                f"Inside each step the host waits for the device, because this {cause}. "
                "Keep the value on the device, or read it after the optimizer's step."
            )
            for _ in range(sum(counts) if len(counts) >= min(2, self._steps) else 0):
                self._journal.report("slow", "host-wait", message, list(places))

    def _cause(self, name: str, args: Args, kwargs: Kwargs) -> str | None:
        source = args[1] if name == "copy_" else next(iter(args), None)
        if not isinstance(source, Tensor) or source.device.type != self._device_type:
            return None
        if name == "_to_copy":
            return _COPY if str(kwargs.get("device")) == "cpu" and not kwargs.get("non_blocking") else None
        if name == "copy_":
            return _COPY if args[0].is_cpu and not any(args[2:]) else None
        takes_mask = name == "index" or (name.startswith("index_put") and args[2].numel() > 1)
        if takes_mask and any(t.dtype is torch.bool and not t.is_cpu for t in tensors_in(args[1])):
            return f"indexes by a mask, and so {_SIZED}"
        return _WAITING.get(name)

    def _note(self, cause: str, caller: FrameType) -> None:
        """Count a wait, unless it is inside torch or a trainer, where the script cannot change it."""
        path = caller.f_code.co_filename
        if self.in_step and (is_users(path) or (self._running_modules and not is_plumbing(path))):
            self._pending[tuple(callers()), cause] += 1
