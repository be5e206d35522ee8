"""Hardware that is planned for without being at hand."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accel.backends.capabilities import Library
from accel.backends.cards import cuda_capabilities, npu_capabilities
from accel.errors import SettingsError, suggest
from accel.plan.jsonfile import read_json
from accel.plan.machine import Machine
from accel.plan.values import Limits, scalar, shown

MAX_DEVICES = 65_536
# Vendors' "32GB" is 32 × 2³⁰ bytes.
_GIB = 2**30

_CAPABILITIES = {"cuda": cuda_capabilities, "npu": npu_capabilities}


@dataclass(frozen=True)
class Profile:
    name: str
    memory_gb: float
    backend: str = "cuda"
    bf16: bool = True
    devices_per_node: int = 8
    host_memory_gb: float = 512
    # The size in the card's name, where its driver reports much less.
    sold_as_gb: float | None = None


PROFILES = (
    Profile("V100", 32, bf16=False),
    Profile("A100", 80, host_memory_gb=1024),
    Profile("H100", 80, host_memory_gb=2048),
    Profile("H200", 140, host_memory_gb=2048),
    Profile("Ascend910A", 32, "npu", bf16=False),
    Profile("Ascend910B", 60.96, "npu", host_memory_gb=1024, sold_as_gb=64),
)
_PROFILE_KEYS: dict[str, tuple[type, Limits]] = {
    "name": (str, {}),
    "memory_gb": (float, {"above": 0, "below": 1e6}),
    "backend": (str, {"choices": tuple(_CAPABILITIES)}),
    "bf16": (bool, {}),
    "devices": (int, {"least": 1}),
    "devices_per_node": (int, {"least": 1, "below": 1025}),
    "host_memory_gb": (float, {"above": 0, "below": 1e9}),
}


def machine_for(hardware: str) -> Machine:
    """From "8xV100-32GB", "H100", "16xAscend910B", or a JSON profile: "card.json", "8xcard.json"."""
    counted = (
        None
        if _is_file(hardware)
        else re.fullmatch(r"\s*(\d{1,3}(?:,\d{3})|\d{1,9})\s*[xX×*]\s*(.+)", hardware)
    )
    count, name = (
        (int(counted[1].replace(",", "")), counted[2].strip()) if counted else (None, hardware.strip())
    )
    if name.lower().endswith(".json") or _is_file(name):
        profile, own_count = _read_profile(name)
    else:
        profile, own_count = _named_profile(name), 1
    count = own_count if count is None else count
    if not 1 <= count <= MAX_DEVICES:
        raise SettingsError(f"--for takes 1 to {MAX_DEVICES:,} devices, not {count:,}.")
    per_node = profile.devices_per_node
    if count > per_node and count % per_node:
        fewer = count - count % per_node
        raise SettingsError(
            f"{count} devices do not fill nodes of {per_node}. Use {fewer} or {fewer + per_node}, "
            "or a JSON profile with its own devices_per_node."
        )
    label = f"{profile.name}-{profile.memory_gb:g}GB"
    return Machine(
        backend=profile.backend,
        backend_reason=f"planned for {count} × {label}, with DeepSpeed taken as installed",
        capabilities=_CAPABILITIES[profile.backend](label, bf16=profile.bf16),
        device_memory=int(profile.memory_gb * _GIB),
        host_memory=int(profile.host_memory_gb * _GIB),
        world_size=count,
        local_size=min(count, per_node),
        device_count=per_node,
        apex=Library(problem="apex is taken as not installed"),
        deepspeed=Library(),
        profile=label,
    )


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except (OSError, ValueError):
        return False


def _named_profile(text: str) -> Profile:
    sized = re.fullmatch(r"(.*)[-_ ](\d{1,5}(?:\.\d{1,3})?) ?G(?:i?B)?", text[:200], re.IGNORECASE)
    name = sized[1] if sized else text
    for profile in PROFILES:
        if _bare(name) == _bare(profile.name) and (not sized or float(sized[2])):
            if sized and float(sized[2]) != profile.sold_as_gb:
                return replace(profile, memory_gb=float(sized[2]))
            return profile
    known = [profile.name for profile in PROFILES]
    raise SettingsError(
        f"Unknown hardware {shown(text)}.{suggest(name, known)} Write it like 8xV100-32GB, with one of "
        f"{', '.join(known)}, or name a JSON profile."
    )


def _bare(name: str) -> str:
    return re.sub(r"nvidia|tesla|huawei|ascend|[-_\s]", "", name.lower())


def _read_profile(path: str) -> tuple[Profile, int]:
    values: dict[str, Any] = {"name": Path(path).stem}
    for key, value in read_json(path).items():
        if key not in _PROFILE_KEYS:
            raise SettingsError(
                f"Unknown key {shown(key)} in {path}.{suggest(key, _PROFILE_KEYS)} "
                f"A profile has {', '.join(_PROFILE_KEYS)}."
            )
        kind, limits = _PROFILE_KEYS[key]
        values[key] = scalar(kind, value, f"{key} in {path}", limits)
    if "memory_gb" not in values:
        raise SettingsError(f'{path} does not give a device\'s memory. Add, for example, "memory_gb": 48.')
    count = values.pop("devices", 1)
    return Profile(**values), count
