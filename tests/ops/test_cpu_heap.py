"""Each case has a process of its own, since an allocator cannot be taken out again."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the allocator is changed on Linux only")

SCRIPT = """
import json, os, random, psutil, torch
from concurrent.futures import ThreadPoolExecutor
from accel.backends.cpu.heap import keep_freed_memory

def growth(tensors, floats):
    before = psutil.Process().memory_info().rss
    held = [torch.ones(floats) for _ in range(tensors)]
    return psutil.Process().memory_info().rss - before

def churn(seed):
    draw, held, intact = random.Random(seed), {}, True
    for mark in range(seed, 4000, 4):
        if old := held.pop(slot := draw.randrange(20), None):
            intact &= bool((old[0] == old[1]).all()) and old[0].data_ptr() % 64 == 0
        held[slot] = torch.full((draw.choice([0, 5, 8191, 8192, 30001, 70000]),), mark), mark
    return intact

earlier = torch.ones(2**20)
keep_freed_memory()
keep_freed_memory()
del earlier
found = {"first": growth(32, 2**19), "merged": growth(1, 15 * 2**20), "again": growth(1, 14 * 2**20)}
with ThreadPoolExecutor(3) as pool:
    found["intact"] = all(pool.map(churn, range(3)))
if not (child := os.fork()):
    os._exit(not churn(3))
found["child"] = os.waitpid(child, 0)[1]
try:
    torch.empty(2**50)
except RuntimeError as error:
    found["error"] = str(error)
found["heap"] = "tensor-heap" in open("/proc/self/maps").read()
print(json.dumps(found))
"""


def observed(**variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment))


def test_freed_tensors_merge_and_are_reused_across_threads_and_forks(cpu_kernels):
    found = observed()
    assert found["heap"] and found["intact"] and found["child"] == 0
    assert found["first"] > 50e6
    assert found["merged"] < 1e6
    assert "can't allocate memory" in found["error"]


@pytest.mark.parametrize("users_own", [{}, {"MALLOC_MMAP_THRESHOLD_": "131072"}], ids=["ours", "the user's"])
def test_without_the_heap_glibc_keeps_memory_unless_the_user_chose_otherwise(users_own):
    found = observed(ACCEL_CPU_KERNELS="0", **users_own)
    assert not found["heap"]
    assert (found["again"] > 50e6) == bool(users_own)
