"""Checking the ranks against the machine and the model."""

import math
from typing import NoReturn

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.engines import FSDP
from accel.plan.layout import splits, uneven_split, why_no_pipeline, why_no_tensor_parallel
from accel.plan.values import flag

_AXES = ("pipeline", "tensor_parallel")


def check_ranks(draft: Draft) -> None:
    machine, nproc = draft.machine, draft.settings.nproc
    if machine.local_size > machine.device_count and not machine.capabilities.shared_device:
        raise SettingsError(
            f"{machine.local_size} processes need a device each, and this machine shows "
            f"{machine.device_count}. Use --nproc {machine.device_count}"
            + (
                f", or widen {variable}."
                if (variable := machine.capabilities.visible_devices_variable)
                else "."
            )
        )
    if nproc is None or nproc == machine.local_size:
        return
    if machine.profile:
        draft.no_effect("--for gives the number of devices", "nproc")
    elif machine.world_size > 1:
        draft.no_effect(f"a launcher has started {machine.local_size} processes on this machine", "nproc")
    else:
        raise SettingsError(
            f"{draft.as_written('nproc')} cannot start processes from inside a script. "
            f"Run it with `accel launch --nproc {nproc} script.py`."
        )


def choose_mesh(draft: Draft) -> None:
    for name in _AXES:
        size, axis = getattr(draft.settings, name), flag(name).removeprefix("--")
        if size == 0:
            draft.choose(name, 1, f"{draft.as_written(name)} means none")
        if size > 1 and (problem := draft.capabilities.unsupported_engines.get(axis)):
            raise SettingsError(
                f"{draft.as_written(name)} cannot run here: {problem.rstrip('.')}. Drop {flag(name)}."
            )
    if draft.settings.pipeline * draft.settings.tensor_parallel > 1:
        _check_model(draft)
        _check_machine(draft)


def _check_model(draft: Draft) -> None:
    parts, settings = draft.shape.parts, draft.settings
    for name, why_not in zip(_AXES, (why_no_pipeline, why_no_tensor_parallel), strict=True):
        if getattr(settings, name) > 1 and (problem := why_not(parts)):
            raise SettingsError(
                f"{draft.as_written(name)} cannot split this model: {problem.rstrip('.')}. "
                f"Any model can be spread over devices with --engine {FSDP.name}."
            )
    layers = len(parts.blocks)
    if settings.pipeline > max(1, layers):
        _refuse(draft, f"{draft.as_written('pipeline')} needs a layer per stage, and the model has {layers}")
    if problem := uneven_split(parts, settings.tensor_parallel):
        _refuse(draft, f"{draft.as_written('tensor_parallel')} does not divide the model's {problem}")


def _check_machine(draft: Draft) -> None:
    settings, world, local = draft.settings, draft.machine.world_size, draft.machine.local_size
    ranks = settings.pipeline * settings.tensor_parallel
    if world % ranks:
        asked = " with ".join(draft.as_written(name) for name in _AXES if getattr(settings, name) > 1)
        _refuse(draft, f"{asked} needs a multiple of {ranks} ranks, and this run has {world}")
    if local % settings.tensor_parallel:
        asked = draft.as_written("tensor_parallel")
        _refuse(draft, f"{asked} must stay inside a node, and a node has {local} ranks")


def _refuse(draft: Draft, problem: str) -> NoReturn:
    """Name the nearest split on these ranks, and the nearest on another number of them."""
    machine, parts = draft.machine, draft.shape.parts
    wanted = (draft.settings.pipeline, draft.settings.tensor_parallel)

    def distance(split: tuple[int, int]) -> tuple[float, int]:
        apart = sum(abs(math.log(size / asked)) for size, asked in zip(split, wanted, strict=True))
        return round(apart, 9), math.prod(split)

    def flags(split: tuple[int, int]) -> str:
        return f"--pipeline {split[0]} --tensor-parallel {split[1]}"

    common = math.gcd(*(size for size, _ in parts.tensor_divides))
    tensor_sizes = [size for size in range(1, common + 1) if common % size == 0] or [wanted[1]]
    stages = min(wanted[0], max(1, len(parts.blocks)))
    ideal = min(((stages, size) for size in tensor_sizes), key=distance)
    here = min(splits(draft.shape, machine.world_size, machine.local_size), key=distance)
    fixes = [flags(here)] if here == ideal or machine.world_size > 1 else []
    group = math.prod(ideal)
    if machine.world_size % group:
        ranks = max(1, round(machine.world_size / group)) * group
        one_node = machine.world_size == machine.local_size and not machine.profile
        count = f"--nproc {ranks}" if one_node else f"{ranks} ranks"
        fixes.append(count if ideal == wanted else f"{flags(ideal)} with {count}")
    raise SettingsError(f"{problem}. Use {', or '.join(fixes)}.")
