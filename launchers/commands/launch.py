"""`accel launch`: any script on several processes."""

import argparse
import os

from accel.errors import SettingsError
from accel.launchers.processes.job import plan_job
from accel.launchers.processes.start import start


def run(args: argparse.Namespace) -> int:
    job = plan_job(program_of(args, "launch"), args, args.nproc, args.max_restarts, args.backend)
    return start(job, args.dry_run, args.attached)


def program_of(args: argparse.Namespace, command: str) -> list[str]:
    """Python's arguments for the script or module that follows the command's flags."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise SettingsError(
            f"Nothing to {command}. Give a script, as in `accel {command} --nproc 2 train.py`."
        )
    if args.module:
        return ["-m", *program]
    if not os.path.isfile(program[0]):
        raise SettingsError(
            f"There is no script {program[0]}. Give a Python file without `python` before it, "
            "or a module after -m."
        )
    return program
