"""The pure function from facts and settings to a plan."""

from accel.backends.capabilities import Capabilities
from accel.backends.reporting import format_bytes
from accel.plan.choose.buckets import choose_buckets
from accel.plan.choose.engine import choose_engine
from accel.plan.choose.kernels import choose_kernels
from accel.plan.choose.mesh import check_ranks, choose_mesh
from accel.plan.choose.precision import check_precision_settings, choose_precision
from accel.plan.choose.schedule import choose_schedule
from accel.plan.draft import Draft
from accel.plan.ds_config.passed_on import choose_passed_on, nested
from accel.plan.fit.advice import way_to_fit
from accel.plan.fit.estimate import Memory
from accel.plan.fit.search import LAYOUT, cheapest, finish
from accel.plan.machine import Machine
from accel.plan.plan import Choice, Plan
from accel.plan.resolve import Request
from accel.plan.settings import ResolvedSettings
from accel.plan.shape import NO_MODEL, ModelShape
from accel.plan.values import FIELDS

_ALWAYS_SHOWN = (
    *("backend", "precision", "engine", "zero", "offload", "pipeline", "tensor_parallel"),
    *("shards", "fuse", "kernels"),
    *("batch", "micro_batch", "accumulation", "steps"),
    *("optimizer", "optimizer_kernel", "lr", "schedule", "warmup", "weight_decay", "clip"),
)
_PLANNED_GROUPS = ("training", "optimizer", "hardware", "parallel")
NO_ACTIVATIONS = (
    "The memory estimate leaves out activations, because this model declares no architecture. "
    "`accel plan --for HARDWARE --script SCRIPT` measures them."
)
_MASK_MEANINGS = {
    "additive": "a mask that is added to the scores",
    "bool-keep": "booleans, True where a key may be seen",
    "bool-hide": "booleans, True where a key is hidden",
}


def make_plan(request: Request, machine: Machine, shape: ModelShape | None = None) -> Plan:
    """Decide everything, or raise SettingsError with the fix. Without a shape, plan for an empty model."""
    draft = Draft(request, machine, shape or NO_MODEL)
    simulation = _simulation(machine.capabilities)
    draft.choose("backend", machine.backend, machine.backend_reason + simulation)
    if machine.profile:
        draft.no_effect("--for gives the backend", "backend")
    check_ranks(draft)
    choose_precision(draft)
    choose_kernels(draft)
    choose_mesh(draft)
    choose_engine(draft)
    draft, memory, advice = _fit(draft)
    choose_buckets(draft)
    check_precision_settings(draft)
    schedule = choose_schedule(draft)
    passed_on = choose_passed_on(draft)
    return Plan(
        settings=ResolvedSettings.of(draft.settings),
        choices=_choices(draft) | passed_on,
        schedule=schedule,
        machine=machine,
        shape=draft.shape,
        memory=memory,
        way_to_fit=advice,
        notes=_notes(draft),
        passed_on=nested(passed_on),
        lr_was_given=request.asked("lr"),
    )


def _fit(start: Draft) -> tuple[Draft, Memory, str | None]:
    """Keep the plain layout if it fits. Else, under --engine auto, change what the user left open."""
    request = start.request
    fixed = {name for name in LAYOUT if request.asked(name)} - {"engine"}
    if request.asked("micro_batch") or request.asked("accumulation"):
        fixed.add("micro_batch")
    draft, memory = finish(start, "micro_batch" in fixed)
    if not memory.has_headroom and request.settings.engine == "auto":
        reason = f"the cheapest layout that fits; without it a device needs {format_bytes(memory.peak)}"
        draft, memory = cheapest(start, fixed, reason) or (draft, memory)
    if start.shape.architecture is None:
        draft.notes.append(NO_ACTIVATIONS)
    return draft, memory, None if memory.fits else way_to_fit(start, draft.settings)


def _choices(draft: Draft) -> dict[str, Choice]:
    request, capabilities = draft.request, draft.capabilities
    automatic = request.deepspeed.automatic if request.deepspeed else {}
    others = [
        name
        for name, field in FIELDS.items()
        if field.metadata["group"] in _PLANNED_GROUPS
        and (name in draft.reasons or name in automatic or request.asked(name))
    ]
    choices = {
        name: Choice(getattr(draft.settings, name), draft.reason(name)) for name in (*_ALWAYS_SHOWN, *others)
    }
    if not draft.engine.takes_shards:
        del choices["shards"]
    meaning = _MASK_MEANINGS[capabilities.mask_format]
    choices["mask_format"] = Choice(
        capabilities.mask_format, f"attention on {draft.machine.backend} takes {meaning}"
    )
    return choices


def _notes(draft: Draft) -> tuple[str, ...]:
    request = draft.request
    won = [f"{request.origin(name)} won over {loser}." for name, loser in request.overridden.items()]
    without_effect = []
    for reason, origins in draft.without_effect.items():
        file = f" in {request.deepspeed.name}" if request.deepspeed else ""
        shared = file if all(origin.endswith(file) for origin in origins) else ""
        names = ", ".join(origin.removesuffix(shared) for origin in origins)
        without_effect.append(
            f"{names}{shared} {'has' if len(origins) == 1 else 'have'} no effect: {reason}."
        )
    return (*won, *draft.notes, *without_effect)


def _simulation(capabilities: Capabilities) -> str:
    if not capabilities.simulated:
        return ""
    return "; a simulation on the CPU" + (
        f", under {capabilities.simulation}" if capabilities.simulation else ""
    )
