import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TINY = ["--layers", "1", "--hidden", "16", "--heads", "2", "--seq-len", "16"]


def rows(run):
    """Strictly: Python's reader would also take NaN and Infinity, which are not JSON."""

    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def losses(run):
    return [row["loss"] for row in rows(run)]


def checkpoints(run):
    return sorted(os.listdir(Path(run, "checkpoints")))


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PYTHONPATH": str(ROOT), "PATH": path, "OMP_NUM_THREADS": "1", **variables}


def spawn(*words, **variables):
    """`accel` in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "accel", *map(str, words)],
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
