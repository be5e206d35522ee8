"""The keys that go to the deepspeed engine as they are, and those that have no effect."""

import math
from typing import Any

from accel.plan.draft import Draft
from accel.plan.ds_config.section import AUTO
from accel.plan.engines import DEEPSPEED
from accel.plan.plan import Choice
from accel.plan.shape import ModelShape

_REDUCE_BUCKET = "zero_optimization.reduce_bucket_size"
_GATHER_BUCKET = "zero_optimization.allgather_bucket_size"
_ALLOCATED = ("reduce_bucket_size", "allgather_bucket_size")


def choose_passed_on(draft: Draft) -> dict[str, Choice]:
    """By dotted key, with no "auto" left."""
    config = draft.request.deepspeed
    if config is None:
        return {}
    without_effect, chosen = dict(config.no_effect), {}
    for key, value in config.passed_on.items():
        name = key.rpartition(".")[2]
        if problem := _why_no_effect(draft, key):
            without_effect[key] = problem
        elif value is AUTO and (automatic := _automatic(name, draft.shape)):
            chosen[key] = automatic
        elif value is AUTO:
            without_effect[key] = '"auto" leaves it to the engine'
        elif name in _ALLOCATED and 0 < draft.shape.parameters < value:
            chosen[key] = Choice(
                draft.shape.parameters, f"the whole model: the rest of {value:,} would stay empty"
            )
        else:
            chosen[key] = Choice(value, "passed on to DeepSpeed")
    if _GATHER_BUCKET in chosen and chosen[_GATHER_BUCKET].value % 2:
        odd = chosen[_GATHER_BUCKET]
        chosen[_GATHER_BUCKET] = Choice(odd.value + 1, f"{odd.reason}; DeepSpeed needs it even")
    for key, reason in without_effect.items():
        draft.without_effect.setdefault(reason, []).append(f"{key} in {config.name}")
    return chosen


def reduce_bucket(draft: Draft) -> int | None:
    """The elements in the config's gradient bucket, which DeepSpeed allocates whole."""
    value = draft.request.deepspeed.passed_on.get(_REDUCE_BUCKET) if draft.request.deepspeed else None
    automatic = _automatic("reduce_bucket_size", draft.shape) if value is AUTO else None
    return automatic.value if automatic else value


def nested(choices: dict[str, Choice]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, choice in choices.items():
        *path, name = key.split(".")
        section = config
        for part in path:
            section = section.setdefault(part, {})
        section[name] = choice.value
    return config


def _why_no_effect(draft: Draft, key: str) -> str | None:
    settings = draft.settings
    if draft.engine is not DEEPSPEED:
        return f"the engine is {settings.engine}, not {DEEPSPEED.name}"
    if key.startswith("zero_optimization.") and (
        not settings.zero or (".stage3_" in key and settings.zero < 3)
    ):
        return f"the ZeRO stage is {settings.zero}"
    if key.endswith(".pin_memory"):
        if settings.offload not in ("all", "optimizer" if ".offload_optimizer." in key else "parameters"):
            return "that part is not offloaded"
        if not draft.capabilities.pinned_memory:
            return f"{draft.capabilities.hardware} has no pinned memory"
    return None


def _automatic(name: str, shape: ModelShape) -> Choice | None:
    """Hugging Face's rules, which size these from the model's width."""
    if not shape.parameters:
        return None
    width = shape.architecture.hidden if shape.architecture else max(1, math.isqrt(shape.largest_tensor))
    sizes = {
        "reduce_bucket_size": (width**2, f"{width}²"),
        "allgather_bucket_size": (width**2, f"{width}²"),
        "stage3_prefetch_bucket_size": (int(0.9 * width**2), f"0.9 × {width}²"),
        "stage3_param_persistence_threshold": (10 * width, f"10 × {width}"),
    }
    basis = "the model's width" if shape.architecture else "the side of the model's largest tensor"
    return Choice(sizes[name][0], f'"auto": {sizes[name][1]}, from {basis}') if name in sizes else None
