"""Whether a step was skipped, which a device may decide long before the host learns of it."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel.backends.base import Accelerator, Event


class Verdict:
    """The host goes on as if the step was taken, and takes that back if it learns otherwise."""

    def __init__(self, known: bool | None) -> None:
        # None until the host has read the flag.
        self.known = known
        # The 0-d boolean on the device, where that made the decision.
        self.flag: Tensor | None = None
        # Whether the next update would be wrong until a skip has been taken back.
        self.blocks_next_update = False
        self._copy: tuple[Tensor, Event] | None = None
        self._actions: list[Callable[[], None]] = []

    @classmethod
    def on_device(cls, flag: Tensor, hw: Accelerator) -> "Verdict":
        """Starts the flag's copy to the host, behind the work that is queued so far."""
        verdict = cls(None)
        copy = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=hw.capabilities.pinned_memory)
        copy.copy_(flag, non_blocking=True)
        event = hw.event()
        assert event is not None
        verdict.flag, verdict._copy = flag, (copy, event)
        return verdict

    def if_skipped(self, action: Callable[[], None], *, before_next_update: bool = False) -> None:
        """Call `action` once the step is known to have been skipped, which may be now."""
        if self.known is None:
            self._actions.append(action)
            self.blocks_next_update |= before_next_update
        elif self.known:
            action()

    def poll(self) -> None:
        """Read the flag if it has arrived."""
        if self._copy is not None and self._copy[1].query():
            self.wait()

    def wait(self) -> bool:
        """Whether the step was skipped. This waits for that step, and for no later work."""
        if self._copy is not None:
            (copy, event), actions = self._copy, self._actions
            if not event.query():
                event.synchronize()
            self.known, self._copy, self._actions = bool(copy), None, []
            for action in actions if self.known else ():
                action()
        return bool(self.known)
