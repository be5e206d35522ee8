"""`accel setup`: fetch and build what a simulator needs, and show that it starts."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import accel
from accel.errors import BackendError
from accel.launchers.terminal import printable
from accel.simulators import packages, startup

# It runs in a process of its own, where the simulator loads before torch as it will for the user.
_TRIAL = """
import sys
sys.path.insert(0, sys.argv[1])
import accel
hw = accel.get_accelerator()
import torch
assert (torch.ones(2, device=hw.device) + 1).tolist() == [2, 2]
print(hw.capabilities.simulation)
"""


def run(args: argparse.Namespace) -> int:
    startup.cancel()
    name = args.simulator
    startup.driver(name).set_up()
    # A trial that has passed with these stubs and this torch need not run again.
    record = packages.cache_folder() / f"{name}-{packages.environment_digest()}.txt"
    if not record.exists():
        software = _try(name)
        try:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(software, "utf-8")
        except OSError as error:
            raise BackendError(f"Cannot write {record}: {error.strerror}. Set ACCEL_CACHE.") from None
    print(
        printable(f"{name} is ready, under {record.read_text('utf-8')}. Select it with ACCEL_BACKEND={name}.")
    )
    return 0


def _try(name: str) -> str:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("ACCEL_SIM_")}
    done = subprocess.run(
        [sys.executable, "-c", _TRIAL, str(Path(accel.__file__).parents[1])],
        env={**environment, "ACCEL_BACKEND": name},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise BackendError(f"{name} is fetched, but does not start here: {cause}")
    return done.stdout.strip().rpartition("\n")[2]
