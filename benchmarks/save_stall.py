"""How long a save holds up training, written at once and in the background.

    python -m benchmarks.save_stall [--repeat 3]

The stall is the time of a save and the steps that follow it, less that of as many steps with no save, so it
includes whatever the writing thread takes from the training.
"""

import argparse
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

import accel
from accel.engines.background_save import BackgroundSaver
from accel.models.builder import ModelBuilder
from accel.models.config import make_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeat", type=int, default=3, help="rounds; medians are reported")
    parser.add_argument(
        "--steps", type=int, default=8, help="steps after a save, enough to outlast its writing"
    )
    args = parser.parse_args()
    builder = ModelBuilder(make_config("gpt2", layers=9, hidden=768, heads=12, seq_len=32))
    engine, saver = accel.prepare(builder, precision="fp32"), BackgroundSaver()
    ids = torch.arange(32)[None]

    def train(steps: int) -> None:
        for _ in range(steps):
            float(engine.train_step(ids, lambda model, rows: model(rows, labels=rows)))

    train(2)
    calls, totals = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint")
        ways = {
            "no save": lambda: None,
            "at once": lambda: engine.save(path),
            "in the background": lambda: saver.save(lambda: engine.save(path)),
        }
        for _ in range(args.repeat):
            for way, save in ways.items():
                began = time.perf_counter()
                save()
                calls[way].append(time.perf_counter() - began)
                train(args.steps)
                saver.wait()
                totals[way].append(time.perf_counter() - began)
                shutil.rmtree(path, ignore_errors=True)
    print(f"{sum(shape.numel() for shape in builder.shapes.values()):,} parameters")
    print("| save | the call, s | stall, s |\n|---|---|---|")
    for way in list(ways)[1:]:
        print(f"| {way} | {median(calls[way]):.2f} | {median(totals[way]) - median(totals['no save']):.2f} |")


if __name__ == "__main__":
    main()
