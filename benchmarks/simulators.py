"""A simulated training step against the plain CPU step, on the workload `small`.

    python -m benchmarks.simulators sim-npu     # or sim-cuda

Both run in this process, in turns. Exits 1 if the simulated step takes over 5 times as long.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import accel
from accel.backends.selection import SIMULATORS
from benchmarks.speed.workloads import CLIP, LR, WORKLOADS

TARGET = 5
TURNS, STEPS = 9, 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("simulator", choices=sorted(SIMULATORS))
    hw = accel.get_accelerator(parser.parse_args().simulator)
    from benchmarks.speed.contestants import Setup  # Loads torch, which must come after the simulator.

    setup = Setup(WORKLOADS["small"], "fp32", Path(tempfile.gettempdir()))
    seconds: dict[str, list[float]] = {"cpu": [], hw.name: []}
    engines = [
        accel.prepare(setup.builder(), backend=name, precision="fp32", lr=LR, clip=CLIP) for name in seconds
    ]
    batches = setup.batches()
    for _ in range(1 + TURNS):
        for times, engine in zip(seconds.values(), engines, strict=True):
            start = time.perf_counter()
            for _ in range(STEPS):
                float(engine.train_step(next(batches), lambda model, batch: model(**batch)))
            times.append((time.perf_counter() - start) / STEPS)
    # The first turn warms up.
    plain, simulated = (times[1:] for times in seconds.values())
    ratio = statistics.median(slow / fast for fast, slow in zip(plain, simulated, strict=True))
    print(
        f"{hw.name}, under {hw.capabilities.simulation}: {statistics.median(simulated) * 1e3:.1f} ms a step, "
        f"against {statistics.median(plain) * 1e3:.1f} ms on cpu: {ratio:.1f} times (target: {TARGET})"
    )
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
