"""Which card is simulated, how large it is and how many there are, as the environment says."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from accel.backends.ranks import ranks_from
from accel.errors import BackendError, suggest

PROFILE_VARIABLE, MEMORY_VARIABLE = "ACCEL_SIM_PROFILE", "ACCEL_SIM_MEMORY"
DEVICES_VARIABLE = "ACCEL_SIM_DEVICES"
MAX_DEVICES = 16


@dataclass(frozen=True)
class Profile:
    name: str
    device_name: str
    memory: int
    # NVIDIA's compute capability times ten, or Ascend's generation.
    generation: int
    has_float64: bool = True
    has_bf16: bool = True
    # fp16 stops at its largest value and sets a status flag, where other cards give inf.
    saturates: bool = False


def chosen_profile(profiles: Mapping[str, Profile], default: str) -> Profile:
    name = os.environ.get(PROFILE_VARIABLE, "").strip().lower() or default
    if name not in profiles:
        raise BackendError(
            f"{PROFILE_VARIABLE}={name[:40]!r} is no profile of this simulator.{suggest(name, profiles)} "
            f"Use one of {', '.join(profiles)}."
        )
    memory = os.environ.get(MEMORY_VARIABLE, "").strip()
    return replace(profiles[name], memory=parse_size(memory)) if memory else profiles[name]


def device_count() -> int:
    """One for each local rank, or more where a script starts ranks of its own."""
    asked = os.environ.get(DEVICES_VARIABLE, "").strip() or "1"
    if not re.fullmatch(r"\d{1,2}", asked, re.ASCII) or not 1 <= int(asked) <= MAX_DEVICES:
        raise BackendError(f"{DEVICES_VARIABLE}={asked[:40]!r} is not a number from 1 to {MAX_DEVICES}.")
    return max(int(asked), ranks_from(os.environ).local_world_size)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", text.lower(), re.ASCII)
    size = 0
    if match:
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        size = round(float(match[1]) * unit)
    if not 1 <= size < 2**63:
        raise BackendError(f"{MEMORY_VARIABLE}={text[:40]!r} is not a size. Write it like 512MB or 32GiB.")
    return size
