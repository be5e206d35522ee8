"""Checking the ranks against the machine and the model."""

import math
from typing import NoReturn

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.layout import meshes
from accel.plan.shape import Architecture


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
    architecture = draft.shape.architecture if draft.shape else None
    if draft.shape and architecture is None:
        raise SettingsError(
            f"{wishes} needs one of accel's own models, whose blocks it knows. "
            "To spread another model over devices, use --engine fsdp or --zero 3."
        )
    stages, size = draft.settings.pipeline, draft.settings.tensor_parallel
    world, local = draft.machine.world_size, draft.machine.local_size
    if architecture and stages > architecture.layers:
        _refuse(
            draft,
            f"{draft.wish('pipeline')} needs a layer for each stage, and the model has {architecture.layers}",
        )
    if architecture and (problem := _uneven_split(architecture, size)):
        _refuse(draft, f"{draft.wish('tensor_parallel')} does not divide the model's {problem}")
    if world % (stages * size):
        _refuse(draft, f"{wishes} needs a multiple of {stages * size} ranks, and this run has {world}")
    if local % size:
        _refuse(
            draft, f"{draft.wish('tensor_parallel')} must stay inside a node, and a node has {local} ranks"
        )


def _uneven_split(architecture: Architecture, size: int) -> str | None:
    if architecture.kv_heads % size:
        grouped = architecture.kv_heads != architecture.heads
        return f"{architecture.kv_heads} {'key and value heads' if grouped else 'heads'}"
    return f"MLP width of {architecture.mlp}" if architecture.mlp % size else None


def _refuse(draft: Draft, problem: str) -> NoReturn:
    """Name the nearest mesh on these ranks, and the nearest on another number of them."""
    machine, wanted = draft.machine, (draft.settings.pipeline, draft.settings.tensor_parallel)
    architecture = draft.shape.architecture if draft.shape else None

    def distance(mesh: tuple[int, int]) -> tuple[float, int]:
        return round(sum(abs(math.log(a / b)) for a, b in zip(mesh, wanted, strict=True)), 9), mesh[0] * mesh[
            1
        ]

    fixes = []
    ideal = wanted
    if architecture:
        sizes = [
            size for size in range(1, architecture.kv_heads + 1) if not _uneven_split(architecture, size)
        ]
        ideal = min(((min(wanted[0], architecture.layers), size) for size in sizes), key=distance)
        here = min(meshes(architecture, machine.world_size, machine.local_size), key=distance)
        if here == ideal or machine.world_size > 1:
            fixes.append(f"--pipeline {here[0]} --tensor-parallel {here[1]}")
    group = ideal[0] * ideal[1]
    if machine.world_size % group:
        ranks = max(1, round(machine.world_size / group)) * group
        flags = "" if ideal == wanted else f"--pipeline {ideal[0]} --tensor-parallel {ideal[1]} with "
        one_node = machine.world_size == machine.local_size and not machine.profile
        fixes.append(flags + (f"--nproc {ranks}" if one_node else f"{ranks} ranks"))
    raise SettingsError(f"{problem}. Use {', or '.join(fixes) or f'--tensor-parallel {machine.local_size}'}.")
