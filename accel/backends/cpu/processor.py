"""What the operating system says of the host's processor."""

import platform
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Processor:
    name: str
    vendor: str
    features: frozenset[str]


@cache
def describe_processor() -> Processor:
    facts = {}
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                facts[key.strip()] = value.strip()
    except OSError:
        facts = {}
    return Processor(
        name=facts.get("model name") or f"{platform.machine()} CPU",
        vendor=facts.get("vendor_id", ""),
        features=frozenset(facts.get("flags", facts.get("Features", "")).split()),
    )
