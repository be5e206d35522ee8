"""What to start and where, worked out from the flags and the host file."""

import argparse
import re
import socket
from dataclasses import dataclass

import psutil

from accel.backends.host import usable_cores
from accel.backends.network import address_towards, is_loopback
from accel.errors import SettingsError
from accel.textfiles import read_text

DEFAULT_PORT = 29500
MAX_HOSTFILE_BYTES = 1_000_000
MAX_LOCAL_PROCESSES = 1024
# A name never starts with a dash, which ssh would take for an option.
_NAME = r"\w[\w.@-]*"
_IPV6 = r"(?:\w[\w.-]*@)?[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*"
# DeepSpeed's and Open MPI's `name slots=4`, and MPICH's `name:4`.
_HOST_LINES = [
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"({_NAME}|{_IPV6})(?:\s+slots\s*=\s*(\d{{1,6}}))?(?:\s+max[-_]slots\s*=\s*\d+)?",
        rf"({_NAME})\s*:\s*(\d{{1,6}})",
    )
]


@dataclass(frozen=True)
class Node:
    nproc: int
    # None where no host file names the machines.
    host: str | None = None

    @property
    def address(self) -> str:
        """The host without ssh's `user@`."""
        return (self.host or "localhost").rpartition("@")[2]


@dataclass(frozen=True)
class Job:
    # A script and its arguments, or "-m", a module and its arguments.
    program: tuple[str, ...]
    nodes: tuple[Node, ...]
    # The node to run here. None to start them all, each on its host.
    node_rank: int | None
    master_addr: str
    # 0 for any free port, which only a job on one node can use.
    master_port: int
    max_restarts: int = 0
    backend: str | None = None
    redirect_cuda: bool = False


def plan_job(
    program: list[str], args: argparse.Namespace, nproc: int | None, max_restarts: int, backend: str | None
) -> Job:
    """`args` holds the flags of the "machines" group. Where nothing gives `nproc`, it is one per device."""
    nodes = job_nodes(args, nproc, backend)
    _check_range("--master-port", args.master_port, 1, 65535)
    _check_range("--max-restarts", max_restarts, 0, 1_000_000)
    node_rank, master_addr = args.node_rank, args.master_addr
    if nodes[0].host:
        master_addr = master_addr or _first_address(nodes, node_rank)
    else:
        if len(nodes) > 1 and (node_rank is None or not master_addr):
            raise SettingsError(
                f"--nnodes {len(nodes)} needs --node-rank and --master-addr on every machine, or --hostfile."
            )
        node_rank = node_rank or 0
    _check_range("--node-rank", node_rank, 0, len(nodes) - 1)
    return Job(
        program=tuple(program),
        nodes=nodes,
        node_rank=node_rank,
        master_addr=master_addr or "127.0.0.1",
        master_port=args.master_port or (DEFAULT_PORT if len(nodes) > 1 else 0),
        max_restarts=max_restarts,
        backend=backend,
        redirect_cuda=getattr(args, "redirect_cuda", False),
    )


def _first_address(nodes: tuple[Node, ...], node_rank: int | None) -> str:
    """Where the other machines find machine 0, which the host file may call localhost."""
    first = nodes[0].address
    others = [node.address for node in nodes if not is_loopback(node.address)]
    if not is_loopback(first) or not others:
        return first
    if node_rank:
        raise SettingsError(
            f"The host file calls machine 0 {first}, which here means this machine. "
            "Give its address with --master-addr."
        )
    # The other name may be one that only ssh's configuration knows.
    return address_towards(others[0]) or socket.gethostname()


def job_nodes(args: argparse.Namespace, nproc: int | None, backend: str | None) -> tuple[Node, ...]:
    _check_range("--nproc", nproc, 1, MAX_LOCAL_PROCESSES)
    _check_range("--nnodes", args.nnodes, 1, 100_000)
    if not args.hostfile:
        return (Node(nproc or _devices(backend)),) * (args.nnodes or 1)
    hosts = read_hostfile(args.hostfile)
    if (args.nnodes or 0) > len(hosts):
        raise SettingsError(f"--nnodes is {args.nnodes}, but {args.hostfile} names {len(hosts)} machines.")
    return tuple(Node(nproc or slots or _devices(backend), host) for host, slots in hosts[: args.nnodes])


def threads_per_rank(local_ranks: int) -> int:
    return max(1, min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores()) // local_ranks)


def read_hostfile(path: str) -> list[tuple[str, int | None]]:
    hosts: dict[str, int | None] = {}
    for number, line in enumerate(read_text(path, MAX_HOSTFILE_BYTES).splitlines(), 1):
        line = line.partition("#")[0].strip()
        if not line:
            continue
        match = next(filter(None, (form.fullmatch(line) for form in _HOST_LINES)), None)
        if not match or not 1 <= int(match[2] or 1) <= MAX_LOCAL_PROCESSES:
            raise SettingsError(
                f"{path}, line {number}: {line[:80]!r} is not `name slots=N` or `name:N`, "
                f"with N from 1 to {MAX_LOCAL_PROCESSES}."
            )
        if match[1] in hosts:
            raise SettingsError(f"{path}, line {number}: {match[1]} is named twice. Give it one line.")
        hosts[match[1]] = int(match[2]) if match[2] else None
    if not hosts:
        raise SettingsError(f"The host file {path} names no machine. Write one `name slots=N` on each line.")
    return list(hosts.items())


def _devices(backend: str | None) -> int:
    from accel.backends import get_accelerator

    return get_accelerator(backend).device_count()


def _check_range(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise SettingsError(f"{flag} must be from {least} to {most}, not {value}.")
