"""`accel rehearse --for` on Transformers' Llama. It needs sim-cuda, and exits 1 if a target is missed.

python -m benchmarks.full_size cost        # 8B and 70B on 64 and 1,024 H100s: 3 minutes and 4 GB each
python -m benchmarks.full_size accuracy    # the peak against sim-cuda's on two ranks: within 3%
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from accel.backends.reporting import format_bytes
from accel.rehearsal.full_size import rehearse_at_full_size
from accel.rehearsal.full_size.report import FullSizeReport

SCRIPT = str(Path(__file__).with_name("llama.py"))
SECONDS, BYTES, ERROR = 180, 4e9, 0.03


def rehearse(hardware: str, arguments: list[str]) -> FullSizeReport:
    report = rehearse_at_full_size(hardware, [SCRIPT, *arguments], steps=3, timeout=1800)
    if report.stopped_by:
        sys.exit(report.text())
    return report


def cost() -> bool:
    """Time and resident memory are summed over the rehearsal's processes, five times a second."""
    print("| model | script | H100s | peak | fits | FLOPs | wall time | CPU time | memory |")
    print("|---" * 9 + "|")
    met = True
    for layout, size, devices in itertools.product(("fsdp", "accel"), ("8B", "70B"), (64, 1024)):
        start, seconds, most = time.monotonic(), {}, 0
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(rehearse, f"{devices}xH100", [size, layout, "--recompute"])
            while wait([running], 0.2).not_done:
                resident = psutil.Process().memory_info().rss
                for child in psutil.Process().children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        seconds[child.pid] = sum(child.cpu_times()[:2])
                        resident += child.memory_info().rss
                most = max(most, resident)
        report, wall = running.result().to_json(), time.monotonic() - start
        print(
            f"| {size} | {layout} | {devices:,} | {format_bytes(report['peak']['bytes'])} "
            f"| {'yes' if report['fits'] else 'no'} | {report['flops']:.3g} | {wall:.0f} s "
            f"| {sum(seconds.values()):.0f} s | {format_bytes(most)} |",
            flush=True,
        )
        met &= wall < SECONDS and most < BYTES
    return met


def accuracy() -> bool:
    print("| script | sim-cuda | shapes only | error |")
    print("|---" * 4 + "|")
    met = True
    for layout in ("fsdp", "fsdp --recompute", "ddp", "tensor", "accel"):
        arguments = ["20M", *layout.split()]
        with tempfile.TemporaryDirectory() as folder:
            answer = Path(folder, "peak")
            launch = [sys.executable, "-m", "accel", "launch", "--backend", "sim-cuda", "--nproc", "2"]
            subprocess.run(
                [*launch, SCRIPT, *arguments, "--peak", answer],
                env={**os.environ, "ACCEL_SIM_PROFILE": "h100"},
                stdout=subprocess.DEVNULL,
                check=True,
            )
            real = int(answer.read_text())
        peak = rehearse("2xH100", arguments).to_json()["peak"]["bytes"]
        print(f"| {layout} | {real:,} | {peak:,} | {peak / real - 1:+.2%} |", flush=True)
        met &= abs(peak / real - 1) <= ERROR
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("cost", "accuracy"))
    sys.exit(not {"cost": cost, "accuracy": accuracy}[parser.parse_args().part]())
