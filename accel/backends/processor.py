"""What the operating system says of the host's processor."""

import os
import platform
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Processor:
    name: str
    vendor: str
    features: frozenset[str]


def native_halves(features: frozenset[str]) -> set[str]:
    """The half formats that the processor computes, unless oneDNN is held to older instructions."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE"):
        return set()
    needs = {"bf16": {"amx_bf16", "avx512_bf16", "bf16"}, "fp16": {"amx_fp16"}}
    return {name for name, instructions in needs.items() if features & instructions}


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
