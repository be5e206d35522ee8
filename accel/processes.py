"""What the launcher, rehearsals and test ranks share: starting a program, and ending what it started."""

import os
import runpy
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress


def local_job_variables(world_size: int) -> dict[str, str]:
    """The torchrun variables that all ranks share, for a job that meets on a free port of this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def loopback_variables() -> dict[str, str]:
    """The variable that keeps gloo on the loopback interface, if the machine has one of the usual names."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}


def run_program(program: Sequence[str]) -> None:
    """Run a script, or "-m" and a module, with its arguments, in this process as `python` would."""
    if program[0] == "-m":
        sys.argv = list(program[1:])
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(program)
        sys.path.insert(0, os.path.dirname(os.path.realpath(program[0])))
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def kill_descendants(pid: int) -> None:
    import psutil  # The pytest plug-in imports this module in every run, and few runs get here.

    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
