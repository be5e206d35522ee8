"""`accel plan`: what `accel train` would do with the same flags, here or on other hardware."""

import argparse
import json

from accel.launchers.flags import given_settings
from accel.launchers.terminal import printable
from accel.launchers.training.recipe import Recipe
from accel.launchers.training.stored import resolve_run
from accel.plan.hardware import machine_for
from accel.plan.machine import describe


def run(args: argparse.Namespace) -> int:
    request = resolve_run(given_settings(args))
    settings = request.settings
    machine = machine_for(args.hardware) if args.hardware else describe(settings.backend, settings.nproc)
    recipe = Recipe(request)
    builder = recipe.read_data()[1] if settings.data else recipe.outline()
    plan = recipe.plan(builder, machine)
    print(
        json.dumps(plan.to_json(), indent=2) if args.json else printable(f"model: {builder.config}\n\n{plan}")
    )
    return 0
