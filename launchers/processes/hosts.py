"""Starting every machine of a host file from this one."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from accel.backends.network import is_loopback
from accel.errors import SettingsError
from accel.launchers.processes.job import Job
from accel.launchers.processes.signals import handling

# ssh starts a bare shell, so the variables that steer a run go along. Tokens and keys do not.
_FORWARDED_VARIABLES = re.compile(
    r"(ACCEL_|ASCEND|ATB_|GLOO_|HCCL_|HSA_|NCCL_|PYTORCH_|TORCH_)\w*|CUDA_HOME|DS_ACCELERATOR"
    r"|LD_LIBRARY_PATH|OMP_NUM_THREADS|PATH|PYTHONPATH|ROCM_PATH|TASK_QUEUE_ENABLE|TOOLCHAIN_HOME"
)
_SECRET = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)(_|$)")
_STRAGGLER_SECONDS = 8


def node_command(job: Job, node_rank: int) -> list[str]:
    node = job.nodes[node_rank]
    command = [sys.executable, "-m", "accel", "launch", "--attached", "--nproc", str(node.nproc)]
    command += [
        "--nnodes",
        str(len(job.nodes)),
        "--node-rank",
        str(node_rank),
        "--master-addr",
        job.master_addr,
    ]
    command += ["--master-port", str(job.master_port)] if job.master_port else []
    command += ["--max-restarts", str(job.max_restarts)] if job.max_restarts else []
    command += ["--backend", job.backend] if job.backend else []
    command += ["--redirect-cuda"] if job.redirect_cuda else []
    command += job.program
    if node.host in (None, socket.gethostname()) or is_loopback(str(node.host)):
        return command
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if _FORWARDED_VARIABLES.fullmatch(name) and not _SECRET.search(name)
    ]
    remote = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', *variables, *command])}"
    return ["ssh", "-o", "BatchMode=yes", str(node.host), remote]


def run_hosts(job: Job) -> int:
    """Each machine's launcher stays attached through its standard input: see `take_signals_from_stdin`."""
    commands = [node_command(job, node_rank) for node_rank in range(len(job.nodes))]
    if any(command[0] == "ssh" for command in commands) and not shutil.which("ssh"):
        raise SettingsError(
            "--hostfile starts machines over ssh, which is not installed. Or give each --node-rank."
        )
    launchers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        for command in commands
    ]

    def forward(number: int, frame: object) -> None:
        for launcher in launchers:
            with suppress(OSError, ValueError):
                launcher.stdin.write(f"{signal.Signals(number).name}\n".encode())  # type: ignore[union-attr]

    try:
        with handling((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), forward):
            while not any(codes := [launcher.poll() for launcher in launchers]) and None in codes:
                time.sleep(0.05)
        failed = next((node_rank for node_rank, code in enumerate(codes) if code), None)
        if failed is None:
            return 0
        if commands[failed][0] == "ssh" and codes[failed] == 255:
            raise SettingsError(f"ssh to {job.nodes[failed].host} failed. It must work without a password.")
        # Machine 0 shows the job's first error.
        with suppress(subprocess.TimeoutExpired):
            launchers[0].wait(_STRAGGLER_SECONDS)
        code = launchers[failed].returncode
        return code if code > 0 else 128 - code
    finally:
        for launcher in launchers:
            launcher.stdin.close()  # type: ignore[union-attr]
        for launcher in launchers:
            try:
                launcher.wait(_STRAGGLER_SECONDS)
            except subprocess.TimeoutExpired:
                launcher.kill()


def take_signals_from_stdin() -> None:
    """ssh carries no signals, so their names come as lines. The input ends with the first launcher."""
    signal_names = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        for line in signal_names:
            os.kill(os.getpid(), signal.Signals[line.strip()])
        os._exit(1)  # The reaper ends the ranks.

    threading.Thread(target=listen, daemon=True).start()
