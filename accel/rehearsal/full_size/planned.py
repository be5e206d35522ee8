"""The plan of a script's `accel.prepare`, with the measured memory in place of its estimate."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from accel.plan.memory import next_setting
from accel.plan.plan import Plan
from accel.plan.planner import NO_ACTIVATIONS


def collect_plans() -> list[Plan]:
    """The list grows as the script prepares models."""
    preparing: Any = import_module("accel.engines.prepare")
    start = preparing._start
    plans: list[Plan] = []

    def start_and_note(*args: Any, **kwargs: Any) -> Any:
        engine = start(*args, **kwargs)
        plans.append(engine.plan)
        return engine

    preparing._start = start_and_note
    return plans


def with_measured_memory(plans: list[Plan], measured: dict[str, Any]) -> dict[str, Any] | None:
    """Of several plans, that of the largest model."""
    plan = max(plans, key=lambda each: each.parameters or 0, default=None)
    if plan is None or plan.memory is None or not measured["peak"]:
        return None
    largest = measured["largest"]
    memory = replace(
        plan.memory,
        **{part: largest[part] for part in ("weights", "gradients", "optimizer", "activations")},
        temporaries=largest["temporaries"] + largest["communication"] + largest["other"],
        peak=measured["peak"]["bytes"],
        sent=sum(row["sent"] for row in measured["collectives"]),
        measured=True,
    )
    notes = [note for note in plan.notes if note != NO_ACTIVATIONS]
    if len(plans) > 1:
        notes.append(f"The script prepares {len(plans)} models. The memory is that of them all.")
    if memory.fits and not measured["fits"]:
        notes.append("The peak fits, but the allocator ran out of room between its blocks.")
    plan = replace(plan, memory=memory, notes=tuple(notes), way_to_fit=None)
    if not memory.fits:
        # The planner does not know a rank's rows here, which may already be one.
        recompute = (
            not plan.settings.checkpoint_activations and memory.activations > memory.peak - memory.capacity
        )
        setting = "--checkpoint-activations" if recompute else next_setting(plan)
        plan = replace(plan, way_to_fit=f"Next, try {setting}. accel.prepare takes each flag as a keyword.")
    return {"json": plan.to_json(), "text": str(plan)}
