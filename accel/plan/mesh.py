"""Checking the ranks against the machine and the model."""

import math
from typing import NoReturn

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.layout import parts_of, splits, uneven_split, why_no_pipeline, why_no_tensor_parallel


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
            f"{draft.wish('nproc')} cannot start processes from inside a script. "
            f"Run it with `accel launch --nproc {nproc} script.py`."
        )


def choose_mesh(draft: Draft) -> None:
    asked = {"pipeline": "pipeline", "tensor_parallel": "tensor-parallel"}
    for name, engine in asked.items():
        size = getattr(draft.settings, name)
        if size == 0:
            draft.choose(name, 1, f"{draft.wish(name)} means none")
        if size > 1 and (problem := draft.capabilities.unsupported_engines.get(engine)):
            raise SettingsError(
                f"{draft.wish(name)} cannot run here: {problem.rstrip('.')}. Drop --{engine}."
            )
    if draft.model_ranks == 1:
        return
    wishes = " with ".join(draft.wish(name) for name in asked if getattr(draft.settings, name) > 1)
    stages, size = draft.settings.pipeline, draft.settings.tensor_parallel
    world, local = draft.machine.world_size, draft.machine.local_size
    if draft.shape:
        parts = parts_of(draft.shape)
        for name, problem in (
            ("pipeline", why_no_pipeline(parts)),
            ("tensor_parallel", why_no_tensor_parallel(parts)),
        ):
            if problem and getattr(draft.settings, name) > 1:
                raise SettingsError(
                    f"{draft.wish(name)} cannot split this model: {problem.rstrip('.')}. "
                    "Any model can be spread over devices with --engine fsdp."
                )
        if stages > max(1, len(parts.blocks)):
            _refuse(
                draft,
                f"{draft.wish('pipeline')} needs a layer per stage, and the model has {len(parts.blocks)}",
            )
        if problem := uneven_split(parts, size):
            _refuse(draft, f"{draft.wish('tensor_parallel')} does not divide the model's {problem}")
    if world % (stages * size):
        _refuse(draft, f"{wishes} needs a multiple of {stages * size} ranks, and this run has {world}")
    if local % size:
        _refuse(
            draft, f"{draft.wish('tensor_parallel')} must stay inside a node, and a node has {local} ranks"
        )


def _refuse(draft: Draft, problem: str) -> NoReturn:
    """Name the nearest mesh on these ranks, and the nearest on another number of them."""
    machine, wanted = draft.machine, (draft.settings.pipeline, draft.settings.tensor_parallel)

    def distance(mesh: tuple[int, int]) -> tuple[float, int]:
        return round(sum(abs(math.log(a / b)) for a, b in zip(mesh, wanted, strict=True)), 9), mesh[0] * mesh[
            1
        ]

    fixes = []
    ideal = wanted
    if draft.shape:
        parts = parts_of(draft.shape)
        largest = math.gcd(*(size for size, _ in parts.tensor_divides)) or wanted[1]
        sizes = [size for size in range(1, largest + 1) if largest % size == 0]
        ideal = min(((min(wanted[0], max(1, len(parts.blocks))), size) for size in sizes), key=distance)
        here = min(splits(draft.shape, machine.world_size, machine.local_size), key=distance)
        if here == ideal or machine.world_size > 1:
            fixes.append(f"--pipeline {here[0]} --tensor-parallel {here[1]}")
    group = ideal[0] * ideal[1]
    if machine.world_size % group:
        ranks = max(1, round(machine.world_size / group)) * group
        flags = "" if ideal == wanted else f"--pipeline {ideal[0]} --tensor-parallel {ideal[1]} with "
        one_node = machine.world_size == machine.local_size and not machine.profile
        fixes.append(flags + (f"--nproc {ranks}" if one_node else f"{ranks} ranks"))
    raise SettingsError(f"{problem}. Use {', or '.join(fixes) or f'--tensor-parallel {machine.local_size}'}.")
