"""Choosing gloo's interface, on two machines made of Linux network namespaces."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# As on a stock Debian, each machine's own name is 127.0.1.1. Machine 0 also has an interface to nowhere.
TWO_MACHINES = """
set -e
mount -t tmpfs none /run
for n in 0 1; do ip netns add m$n; ip -n m$n link set lo up; done
ip -n m0 link add bridge type veth peer name unused
ip -n m0 addr add 172.17.0.1/16 dev bridge
ip -n m0 link set bridge up
ip link add wire0 netns m0 type veth peer name wire1 netns m1
for n in 0 1; do
    ip -n m$n addr add 10.9.0.1$n/24 dev wire$n
    ip -n m$n link set wire$n up
    printf '127.0.0.1 localhost\\n127.0.1.1 m%s\\n10.9.0.1%s m%s\\n' $n $((1 - n)) $((1 - n)) > hosts$n
done
"""
START = """
for n in 0 1; do
    RANK=$n WORLD_SIZE=2 MASTER_ADDR=m0 MASTER_PORT=29500 ip netns exec m$n unshare -um sh -c \\
        'hostname m$RANK && mount --bind hosts$RANK /etc/hosts && exec timeout 200 "$@" > out$RANK' sh "$@" &
done
wait
"""
RANK = """
import os, sys
sys.path.insert(0, sys.argv[1])
os.environ.pop("GLOO_SOCKET_IFNAME", None)
import accel
from accel.parallel import world
world.join(accel.get_accelerator("cpu"))
print(world.gather_objects(os.environ["GLOO_SOCKET_IFNAME"]))
"""


def test_machines_whose_names_are_loopback_find_each_other(tmp_path):
    def in_namespaces(script, *words):
        command = ["unshare", "-rnm", "sh", "-c", script, "sh", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    if not (shutil.which("unshare") and shutil.which("ip")) or in_namespaces(TWO_MACHINES).returncode:
        pytest.skip("needs iproute2, and permission to make network namespaces")
    said = in_namespaces(TWO_MACHINES + START, sys.executable, "-c", RANK, ROOT).stderr
    assert [(tmp_path / f"out{rank}").read_text() for rank in (0, 1)] == ["['wire0', 'wire1']\n"] * 2, said
