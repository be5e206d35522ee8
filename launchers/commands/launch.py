"""`accel launch`: any script on several processes."""

import argparse
import os

from accel.errors import SettingsError
from accel.launchers.processes.job import plan_job
from accel.launchers.processes.start import start


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise SettingsError("Nothing to launch. Give a script, as in `accel launch --nproc 2 train.py`.")
    if args.module:
        program = ["-m", *program]
    elif not os.path.isfile(program[0]):
        raise SettingsError(
            f"There is no script {program[0]}. Give a Python file without `python` before it, "
            "or a module after -m."
        )
    job = plan_job(program, args, args.nproc, args.max_restarts, args.backend)
    return start(job, args.dry_run, args.attached)
