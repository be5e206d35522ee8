"""What a rank holds while a sharded model is built, saved and loaded.

    python -m benchmarks.sharded_memory

Each figure is the growth of the first rank's peak resident memory during that phase.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

import accel
from accel.testing import run_ranks

RANKS, LAYERS, WIDTH = 4, 24, 3072
ENGINES: dict[str, dict[str, Any]] = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    "ZeRO 3": {"zero": 3},
}


def build() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def growth(work: Callable[[], Any]) -> tuple[Any, int]:
    hw = accel.get_accelerator()
    hw.reset_peak_memory()
    before = hw.memory_allocated()
    return work(), hw.max_memory_allocated() - before


def measure(settings: dict[str, Any], folder: Path) -> list[int]:
    # Imports are not the model's memory.
    accel.prepare(lambda: nn.Linear(2, 2), **settings)
    engine, built = growth(lambda: accel.prepare(build, precision="fp32", **settings))
    return [built, growth(lambda: engine.save(folder))[1], growth(lambda: engine.load(folder))[1]]


def main() -> None:
    print(f"The weights are {LAYERS * WIDTH * (WIDTH + 1) * 4 / 1e6:.0f} MB, on {RANKS} ranks.\n")
    print("| engine | build | save | load |\n|---|---|---|---|")
    for name, settings in ENGINES.items():
        with tempfile.TemporaryDirectory() as scratch:
            sizes = run_ranks(measure, RANKS, settings, Path(scratch) / "checkpoint", timeout=1200)[0]
        print(f"| {name} | " + " | ".join(f"{size / 1e6:.0f} MB" for size in sizes) + " |", flush=True)


if __name__ == "__main__":
    main()
