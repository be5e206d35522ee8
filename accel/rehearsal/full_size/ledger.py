"""Every allocation and release on the device, in order. What a storage was for is often learnt later."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, UntypedStorage

from accel.simulators.callers import Place, callers
from accel.simulators.shapes_only.wrapping import untraced

# A storage that has had several roles keeps the first of these.
_ROLES = ("gathered", "weights", "optimizer", "gradients", "recomputed", "communicated")


@dataclass(eq=False, slots=True)
class Block:
    """One storage. Times are indices into `Ledger.changes`."""

    places: tuple[Place, ...]
    allocated: int
    size: int = 0
    freed: int | None = None
    role: str | None = None
    watch: weakref.ref[UntypedStorage] | None = None


@dataclass
class Step:
    """From the end of one update to the end of the next."""

    start: int
    flops: int = 0
    # Both by the kind of collective and the ranks in its group.
    calls: Counter[tuple[str, int]] = field(default_factory=Counter)
    sizes: Counter[tuple[str, int]] = field(default_factory=Counter)


class Ledger:
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self.changes: list[tuple[Block, int]] = []
        # When each phase began.
        self.phases: list[tuple[int, str]] = [(0, "forward")]
        self.steps = [Step(0)]
        self._live: dict[int, Block] = {}

    def note(self, storage: UntypedStorage) -> Block:
        """Record a new storage, or a change in its size."""
        key, size = storage._cdata, storage.nbytes()
        block = self._live.get(key)
        if block is None:
            block = self._live[key] = Block(tuple(callers()), len(self.changes))
            block.watch = weakref.ref(storage, partial(self._release, key))
        elif block.size and not size:
            # As FSDP does with the weights that it has gathered.
            block.role = "gathered"
        if size != block.size:
            self.changes.append((block, size - block.size))
            block.size = size
        return block

    @untraced
    def _release(self, key: int, watch: object) -> None:
        block = self._live.pop(key)
        block.freed, block.watch = len(self.changes), None
        if block.size:
            self.changes.append((block, -block.size))

    def assign(self, role: str, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            tensor = getattr(tensor, "_local_tensor", tensor)
            if not isinstance(tensor, Tensor) or tensor.device.type != self._device_type:
                continue
            try:
                block = self._live.get(tensor.untyped_storage()._cdata)
            except (RuntimeError, ValueError):  # A lazy or wrapper tensor has no storage.
                continue
            if block and (block.role is None or _ROLES.index(role) < _ROLES.index(block.role)):
                block.role = role

    def begin(self, phase: str) -> None:
        if phase == "update" and len(self.phases) > 1 and self.phases[-2][1] == "backward":
            # What follows a step's last backward pass, such as clipping, is part of the update.
            self.phases[-1] = (self.phases[-1][0], phase)
        else:
            self.phases.append((len(self.changes), phase))

    def end_step(self) -> None:
        self.steps.append(Step(len(self.changes)))
        self.begin("forward")
