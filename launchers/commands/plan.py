"""`accel plan`: what `accel train` would do with the same flags, here or on other hardware."""

import argparse
import json
from dataclasses import replace

from accel.errors import SettingsError
from accel.launchers.flags import given_settings
from accel.launchers.processes.job import job_nodes
from accel.launchers.terminal import printable
from accel.launchers.training.stored import resolve_run
from accel.plan.hardware import machine_for
from accel.plan.machine import Machine, describe
from accel.plan.settings import Settings
from accel.plan.values import flag
from accel.rehearsal.full_size import measured_plan


def run(args: argparse.Namespace) -> int:
    if args.script is not None:
        return _measure(args)
    from accel.launchers.training.recipe import Recipe  # It loads torch, which only a script's process needs.

    request = resolve_run(given_settings(args))
    settings = request.settings
    machine = _machine(args, settings)
    recipe = Recipe(request)
    builder = recipe.read_data()[1] if settings.data else recipe.outline()
    plan = recipe.plan(builder, machine)
    print(
        json.dumps(plan.to_json(), indent=2) if args.json else printable(f"model: {builder.config}\n\n{plan}")
    )
    return 0


def _measure(args: argparse.Namespace) -> int:
    if not args.hardware or not args.script:
        raise SettingsError("Write it like: accel plan --for 64xH100 --script train.py, then its arguments.")
    if given := [*given_settings(args), *(name for name in ("nnodes", "hostfile") if getattr(args, name))]:
        raise SettingsError(
            f"{flag(given[0])} does not go with --script, whose settings are those that it gives "
            "accel.prepare. The script's own flags come after its name."
        )
    data, text = measured_plan(args.hardware, args.script)
    print(json.dumps(data, indent=2) if args.json else text)
    return 0


def _machine(args: argparse.Namespace, settings: Settings) -> Machine:
    if args.hardware and (args.nnodes or args.hostfile):
        raise SettingsError("--for gives the number of devices. Drop --nnodes and --hostfile.")
    if args.hardware:
        return machine_for(args.hardware)
    if not (args.nnodes or args.hostfile):
        return describe(settings.backend, settings.nproc)
    # Every machine is taken to be like this one.
    nodes = job_nodes(args, settings.nproc or (None if args.hostfile else 1), settings.backend)
    here = describe(settings.backend, nodes[0].nproc)
    return replace(here, world_size=sum(node.nproc for node in nodes))
