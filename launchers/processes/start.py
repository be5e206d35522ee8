"""Running a job, or showing what it would run."""

import os
import shlex
import sys

from accel.errors import SettingsError
from accel.launchers.processes.hosts import node_command, run_hosts, take_signals_from_stdin
from accel.launchers.processes.job import Job, threads_per_rank
from accel.launchers.terminal import printable
from accel.simulators import startup


def start(job: Job, dry_run: bool = False, attached: bool = False) -> int:
    """Return the exit code of the first rank to fail, or 0."""
    if dry_run:
        print(printable(describe(job)))
        return 0
    if os.name != "posix":
        raise SettingsError("Starting several processes needs Linux or macOS. On Windows, use WSL.")
    if job.node_rank is None:
        return run_hosts(job)
    if attached:
        take_signals_from_stdin()
    # This process only starts the ranks, which load a simulator for themselves.
    startup.cancel()
    from accel.launchers.processes.agent import run_node  # Loads torch.

    before = dict(os.environ)
    os.environ.update(_environment(job))
    try:
        failure = run_node(job)
    finally:
        os.environ.clear()
        os.environ.update(before)
    if failure is None:
        return 0
    if not (attached and job.node_rank):
        print(printable(failure.message), file=sys.stderr)
    return failure.code


def describe(job: Job) -> str:
    world_size = sum(node.nproc for node in job.nodes)
    port = job.master_port or "a free port"
    lines = [f"processes: {world_size}; machines: {len(job.nodes)}; they meet on {job.master_addr} at {port}"]
    if job.node_rank is None:
        return "\n".join([*lines, *(shlex.join(node_command(job, node)) for node in range(len(job.nodes)))])
    first_rank = sum(node.nproc for node in job.nodes[: job.node_rank])
    for local_rank in range(job.nodes[job.node_rank].nproc):
        variables = {"RANK": first_rank + local_rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": world_size}
        words = [f"{name}={value}" for name, value in {**variables, **_environment(job)}.items()]
        lines.append(shlex.join([*words, sys.executable, *job.program]))
    return "\n".join(lines)


def _environment(job: Job) -> dict[str, str]:
    threads = os.environ.get("OMP_NUM_THREADS") or str(threads_per_rank(job.nodes[job.node_rank or 0].nproc))
    return {"OMP_NUM_THREADS": threads, **({"ACCEL_BACKEND": job.backend} if job.backend else {})}
