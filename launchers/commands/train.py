"""`accel train`: start the ranks, or be one."""

import argparse
import os
import time

from accel.backends.ranks import current_ranks
from accel.errors import SettingsError
from accel.launchers.flags import given_settings
from accel.launchers.processes.heartbeat import Heartbeat
from accel.launchers.processes.job import plan_job
from accel.launchers.processes.rank import ATTEMPT_VARIABLE
from accel.launchers.processes.start import start
from accel.launchers.terminal import outliving_readers
from accel.launchers.training.folder import RunFolder, step_of
from accel.launchers.training.stored import chosen_checkpoint, resolve_run
from accel.simulators import startup


def run(args: argparse.Namespace) -> int:
    with outliving_readers():
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    given = given_settings(args)
    attempt = os.environ.get(ATTEMPT_VARIABLE)
    if attempt not in (None, "0"):
        given["resume"] = True
    request = resolve_run(given)
    settings, ranks = request.settings, current_ranks()
    new_folder = _unused_folder()
    supervised = settings.max_restarts or (request.asked("hang_timeout") and settings.hang_timeout)

    if attempt is not None or ranks.world_size > 1:
        if settings.nproc not in (None, ranks.local_world_size):
            raise SettingsError(
                f"--nproc is {settings.nproc}, but a launcher has already started {ranks.local_world_size} "
                "processes on this machine. Drop --nproc."
            )
        if attempt is None and (supervised or args.dry_run):
            raise SettingsError(
                "--max-restarts, --hang-timeout and --dry-run need accel's own launcher. "
                "Drop them, or use --nproc."
            )
    else:
        program = ["-m", "accel", *args.argv, *([] if settings.out else ["--out", new_folder])]
        nproc = settings.nproc or (None if args.hostfile else 1)
        job = plan_job(program, args, nproc, settings.max_restarts, None)
        if len(job.nodes) > 1 or job.nodes[0].nproc > 1 or args.hostfile or supervised or args.dry_run:
            if settings.out and not job.node_rank:
                RunFolder(settings.out).refuse_if_taken(settings.resume)
            return start(job, args.dry_run)

    # A config file or a resumed run may have named the backend.
    startup.load_for_command(settings.backend)
    chosen, heart = chosen_checkpoint(given), Heartbeat(settings.hang_timeout)
    with heart.connected():
        from accel.launchers.training.session import run_training  # Loads torch.

        run_training(request, new_folder, step_of(chosen) if chosen else None, heart)
    return 0


def _unused_folder() -> str:
    name = os.path.join("runs", time.strftime("%Y%m%d-%H%M%S"))
    return f"{name}-{os.getpid()}" if os.path.exists(name) else name
