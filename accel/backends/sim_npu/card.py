"""The state of the one card that a process simulates."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import RLock
from weakref import WeakValueDictionary

import torch

from accel.backends.reporting import format_bytes
from accel.backends.sim_npu.rules import DeviceMemoryError, broken
from accel.errors import BackendError, suggest

PROFILE_VARIABLE, MEMORY_VARIABLE = "ACCEL_SIM_PROFILE", "ACCEL_SIM_MEMORY"


@dataclass(frozen=True)
class Profile:
    device_name: str
    memory: int
    # No bf16, no fused attention, and fp16 saturates instead of giving inf.
    first_generation: bool


PROFILES = {
    "910a": Profile("Ascend910A", 32 * 2**30, first_generation=True),
    "910b2": Profile("Ascend910B2", 64 * 2**30, first_generation=False),
}
_DEFAULT_PROFILE = "910b2"


class Card:
    def __init__(self) -> None:
        self.profile = PROFILES[_DEFAULT_PROFILE]
        self.capacity = self.profile.memory
        self.allocated = 0
        self.peak = 0
        # The first generation's status flag: set by an overflow, and kept until cleared.
        self.overflowed = False
        self.jit_compile = False
        self.generator = torch.Generator("cpu")
        self.generator.manual_seed(torch.initial_seed())
        # Those made by torch.Generator("npu"), by address: a kernel is handed a new Python object.
        self.own_generators: WeakValueDictionary[int, torch.Generator] = WeakValueDictionary()
        self._lock = RLock()

    def configure(self, environment: Mapping[str, str]) -> None:
        name = environment.get(PROFILE_VARIABLE, "").strip().lower() or _DEFAULT_PROFILE
        if name not in PROFILES:
            raise BackendError(
                f"{PROFILE_VARIABLE}={name[:40]!r} is no profile.{suggest(name, PROFILES)} "
                "Use 910a (first generation) or 910b2 (second)."
            )
        memory = environment.get(MEMORY_VARIABLE, "").strip()
        self.capacity = parse_size(memory) if memory else PROFILES[name].memory
        self.profile = PROFILES[name]
        self.overflowed = False

    def check_room(self, size: int) -> None:
        if size > 0 and self.allocated + size > self.capacity:
            raise broken(
                "out-of-memory",
                f"NPU out of memory. Tried to allocate {format_bytes(size)} with "
                f"{format_bytes(self.allocated)} of {format_bytes(self.capacity)} in use. Use a smaller "
                f"micro-batch, or keep fewer tensors and graphs. {MEMORY_VARIABLE} sets the size.",
                DeviceMemoryError,
            )

    def count(self, change: int) -> None:
        with self._lock:
            self.check_room(change)
            self.allocated += change
            self.peak = max(self.peak, self.allocated)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Make host kernels draw from the card's generator, and leave the host's where it was."""
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", text.lower(), re.ASCII)
    size = 0
    if match:
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        size = round(float(match[1]) * unit)
    if size < 1:
        raise BackendError(f"{MEMORY_VARIABLE}={text[:40]!r} is not a size. Write it like 512MB or 32GiB.")
    return size


CARD = Card()
