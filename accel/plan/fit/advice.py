"""What to try when a plan does not fit."""

from dataclasses import replace

from accel.backends.reporting import format_bytes
from accel.plan.draft import Draft
from accel.plan.fit.search import LAYOUT, cheapest, fitting
from accel.plan.hardware import MAX_DEVICES
from accel.plan.settings import Settings
from accel.plan.values import flag


def way_to_fit(start: Draft, current: Settings) -> str:
    """Other settings that fit these devices, or else the number of devices that is needed."""
    for fixed in (LAYOUT, _kept(start)):
        if found := cheapest(start, fixed, ""):
            return f"It fits in {format_bytes(found[1].peak)} with {_flags(found[0], current)}."
    machine = start.machine
    if machine.capabilities.host_memory or machine.capabilities.simulated:
        return "No layout fits this machine. Use a smaller model, or see `accel plan --for 8xA100`."
    needed = _devices_needed(start)
    if needed is None:
        return f"No layout fits on up to {MAX_DEVICES:,} of these. Use larger devices, or a smaller model."
    larger = _on_devices(start, needed)
    found = cheapest(larger, _kept(start), "")
    how = f", with {_flags(found[0], start.request.settings)}" if found else ""
    return f"No layout fits on {machine.world_size}. It needs {needed:,} devices like these{how}."


def _kept(start: Draft) -> tuple[str, ...]:
    """Advice on memory never turns recomputation off."""
    return ("checkpoint_activations",) if start.settings.checkpoint_activations else ()


def _flags(found: Draft, current: Settings) -> str:
    """The flags that turn the current settings into those that were found."""
    settings, asked = found.settings, found.request.settings
    # Left out, the number of shards follows from the engine.
    implied = found.mesh.data_parallel if found.engine.takes_shards else 1
    current = replace(current, zero=current.zero or 0, shards=asked.shards or implied)
    changed = {name for name in (*LAYOUT, "micro_batch") if getattr(settings, name) != getattr(current, name)}
    # A setting that the planner had adapted or chosen must be spelt out once the rest is.
    changed |= {name for name in LAYOUT if getattr(asked, name) not in (None, getattr(settings, name))}
    words = [
        flag(name) if (value := getattr(settings, name)) is True else f"{flag(name)} {value}"
        for name in (*LAYOUT, "micro_batch")
        if name in changed
    ]
    if current.accumulation and settings.micro_batch != current.micro_batch:
        words.append(f"--accumulation {settings.accumulation}")
    return " ".join(words)


def _on_devices(start: Draft, count: int) -> Draft:
    larger = start.fork()
    larger.machine = replace(
        start.machine, world_size=count, local_size=min(count, start.machine.device_count)
    )
    # The batch stays, and how it is cut follows from the new number of ranks.
    larger.settings = replace(start.settings, accumulation=None, micro_batch=None)
    return larger


def _devices_needed(start: Draft) -> int | None:
    """Devices of one node, then whole nodes: doubling until it fits, then bisecting."""
    per_node, have = start.machine.device_count, start.machine.world_size

    def fits(count: int) -> bool:
        return any(fitting(_on_devices(start, count), _kept(start), ""))

    for count in range(have + 1, per_node + 1):
        if fits(count):
            return count
    too_few = enough = max(1, have // per_node)
    while enough == too_few or not fits(enough * per_node):
        too_few, enough = enough, enough * 2
        if enough * per_node > MAX_DEVICES:
            return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits(middle * per_node) else (middle, enough)
    return enough * per_node
