"""Where accel's step goes: `python -m benchmarks.speed.profile small`."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.speed import contestants
from benchmarks.speed.workloads import WORKLOADS

_SHOWN = 10


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.profile", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    workload = WORKLOADS[parser.parse_args(words).workload]
    samples: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        step = getattr(contestants, workload.ours)(contestants.Setup(workload, "fp32", Path(folder)))
        step(), step()
        for _ in range(workload.turns * workload.steps):
            with torch.profiler.profile() as profile, torch.profiler.record_function("Python"):
                step()
            for event in profile.key_averages():
                samples[event.key].append((event.self_device_time_total or event.self_cpu_time_total) / 1e3)
    times = sorted(((statistics.median(values), name) for name, values in samples.items()), reverse=True)
    total = sum(time for time, _ in times)
    print("| operation | ms a step | share |\n| --- | --- | --- |")
    for time, name in [*times[:_SHOWN], (sum(time for time, _ in times[_SHOWN:]), "all others")]:
        print(f"| {name} | {time:.1f} | {time / total:.0%} |")


if __name__ == "__main__":
    main()
