"""Choosing the learning-rate schedule: accel's own, or that of a DeepSpeed config."""

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.ds_config.schedules import SCHEDULES
from accel.plan.resolve import Precedence
from accel.plan.schedule import Schedule


def choose_schedule(draft: Draft) -> Schedule:
    request, config = draft.request, draft.request.deepspeed
    scheduler = config.scheduler if config else None
    options = dict(config.scheduler_options) if config else {}
    if scheduler and request.precedence("schedule") > Precedence.DEEPSPEED:
        draft.reasons["schedule"] = f"set by --schedule, which won over {scheduler}"
        scheduler, options = None, {}
    if scheduler == "WarmupCosineLR":
        ratio = options.pop("cos_min_ratio", 1e-4)
        if request.precedence("min_lr") < Precedence.GIVEN:
            draft.choose("min_lr", ratio * draft.settings.lr, f"WarmupCosineLR's cos_min_ratio of {ratio:g}")
        else:
            draft.reasons["min_lr"] = (
                f"set by --min-lr, which won over WarmupCosineLR's cos_min_ratio of {ratio:g}"
            )

    settings = draft.settings
    warms_up = scheduler not in ("OneCycle", "LRRangeTest")
    if scheduler == "LRRangeTest" or (settings.schedule == "constant" and not scheduler):
        draft.no_effect("the learning rate does not decay; see --schedule", "min_lr")
    elif settings.min_lr > settings.lr and (isinstance(settings.optimizer, str) or request.asked("lr")):
        raise SettingsError(
            f"{draft.as_written('min_lr')} is above {draft.as_written('lr')}. Lower --min-lr."
        )
    if warms_up and settings.schedule != "constant" and settings.steps is None:
        raise SettingsError(
            f"{draft.as_written('schedule')} decays to the end of the run, so it needs --steps. Give it."
        )
    if not warms_up:
        draft.no_effect(f"{scheduler} has no warm-up", "warmup")
    elif settings.steps is not None and settings.warmup > settings.steps:
        draft.notes.append(
            f"The run ends at step {settings.steps}, before its warm-up of {settings.warmup} does."
        )

    if scheduler and config:
        draft.reasons["schedule"] = f"DeepSpeed's {scheduler}, update for update, from {config.name}"
        if warms_up and settings.warmup:
            draft.reasons["schedule"] += f"; its warm-up is {options.get('warmup_type', 'log')}"
    kind = SCHEDULES[scheduler] if scheduler else Schedule
    return kind(settings.lr, settings.schedule, settings.warmup, settings.steps, settings.min_lr, **options)
