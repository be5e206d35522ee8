"""What the real torch_npu keeps in its allocator, generators and options."""

from threading import RLock
from weakref import WeakValueDictionary

import torch

from accel.backends.reporting import format_bytes
from accel.simulators.card import CARD
from accel.simulators.profiles import MEMORY_VARIABLE
from accel.simulators.rules import DeviceMemoryError, broken


class State:
    def __init__(self) -> None:
        self.allocated = 0
        self.peak = 0
        self.jit_compile = False
        self.generator = torch.Generator("cpu")
        self.generator.manual_seed(torch.initial_seed())
        # Those made by torch.Generator("npu"), by address: a kernel is handed a new Python object.
        self.own_generators: WeakValueDictionary[int, torch.Generator] = WeakValueDictionary()
        self._lock = RLock()

    def check_room(self, size: int) -> None:
        if size > 0 and self.allocated + size > CARD.profile.memory:
            raise broken(
                "out-of-memory",
                f"NPU out of memory. Tried to allocate {format_bytes(size)} with "
                f"{format_bytes(self.allocated)} of {format_bytes(CARD.profile.memory)} in use. Use a "
                f"smaller micro-batch, or keep fewer tensors and graphs. {MEMORY_VARIABLE} sets the size.",
                DeviceMemoryError,
            )

    def count(self, change: int) -> None:
        with self._lock:
            self.check_room(change)
            self.allocated += change
            self.peak = max(self.peak, self.allocated)


STATE = State()
