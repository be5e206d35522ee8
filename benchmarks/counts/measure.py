"""Counting one contestant's step, in a process of its own."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.workloads import WORKLOADS


@dataclass(frozen=True)
class Record:
    matmul_flops: int
    bytes_moved: int
    launches: int
    # By operator.
    host_waits: dict[str, int]
    # The vendor's allocator's, with the weights and the optimizer's state.
    peak_bytes: int


def measure(backend: str, workload: str, contestant: str, precision: str, computed: bool = False) -> Record:
    """The second step, so that the optimizer has its state. `contestant` is a function of `contestants`.

    Unless `computed`, large tensors are allocated and never filled, which changes no count.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_count, backend, workload, contestant, precision, computed).result()


class _Deaf:
    """An observer of a run with shapes only that needs none of its reports."""

    def __getattr__(self, name: str) -> object:
        return lambda *report: None


def _count(backend: str, workload: str, contestant: str, precision: str, computed: bool) -> Record:
    # On CUDA, Transformers would download compiled kernels, which no simulator can run.
    os.environ.update(ACCEL_BACKEND=backend, USE_HUB_KERNELS="NO")
    # Libraries print as they load, and the standard output is for the tables.
    os.dup2(2, 1)
    import accel

    hw = accel.get_accelerator()
    from accel.simulators import shapes_only
    from accel.simulators.counting import counting
    from benchmarks.speed import contestants

    if problem := shapes_only.why_not(backend):
        raise accel.AccelError(problem)
    if not computed:
        shapes_only.install(backend, _Deaf())  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        step = getattr(contestants, contestant)(
            contestants.Setup(WORKLOADS[workload], precision, Path(folder))
        )
        step()
        hw.reset_peak_memory()
        with counting(hw) as counts:
            step()
    waits, peak = dict(counts.waits), hw.max_memory_allocated()
    return Record(counts.matmul_flops, counts.bytes_moved, counts.launches, waits, peak)
