"""One machine that stands for all the ranks of a job, so that they make the same plan."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from accel.backends.capabilities import Capabilities, Library
from accel.plan.machine import Machine


def weakest(machines: Sequence[Machine]) -> Machine:
    """What every rank has: the least memory, and the formats, kernels and libraries that they share."""
    for machine in machines:
        if machine.local_size > machine.device_count and not machine.capabilities.shared_device:
            return machine  # The planner refuses it, on every rank.
    first = machines[0]
    if all(replace(machine, backend_reason=first.backend_reason) == first for machine in machines):
        return first
    least = min(machines, key=_strength)
    # A tensor-parallel group stays inside a node, so its size must divide that of every node.
    local_size = math.gcd(*(machine.local_size for machine in machines))
    common = replace(
        least,
        backend_reason=f"{least.backend_reason}; the ranks differ, so the plan is for the weakest",
        capabilities=_shared_capabilities([least.capabilities, *(m.capabilities for m in machines)]),
        host_memory=min(machine.host_memory * local_size // machine.local_size for machine in machines),
        local_size=local_size,
        apex=_shared_library([machine.apex for machine in machines]),
        deepspeed=_shared_library([machine.deepspeed for machine in machines]),
    )
    per_rank = min(machine.memory_per_rank for machine in machines)
    return replace(common, device_memory=per_rank * common.ranks_per_device)


def _strength(machine: Machine) -> tuple[int, ...]:
    facts = machine.capabilities
    return len(facts.dtypes), facts.native_bf16, facts.native_fp16, machine.memory_per_rank


def _shared_capabilities(each: list[Capabilities]) -> Capabilities:
    names = [field.name for field in fields(Capabilities)]
    return Capabilities(**{name: _shared([getattr(facts, name) for facts in each]) for name in names})


def _shared_library(each: list[Library]) -> Library:
    worst = next((library for library in each if library.problem), each[0])
    return replace(worst, lacks=_shared([library.lacks for library in each]))


def _shared(values: list[Any]) -> Any:
    """Flags and collections say what a rank has, and mappings what it lacks. Names are the first rank's."""
    first = values[0]
    if isinstance(first, bool):
        return all(values)
    if isinstance(first, (frozenset, tuple)):
        return type(first)(item for item in first if all(item in value for value in values))
    if isinstance(first, Mapping):
        return {part: reason for value in values for part, reason in value.items()}
    return first
