"""How long a checkpoint holds up the training of a model of 100 million parameters.

    python -m benchmarks.save_stall [--threads 1] [--repeat 3] [--at-once]

The stall is the time of a save and the steps that follow it, less that of as many steps with no save, so it
includes whatever the writing thread takes from the training. `--at-once` runs on the first release too.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import accel
from accel.models.builder import ModelBuilder
from accel.models.config import make_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=1, help="of the training")
    parser.add_argument("--repeat", type=int, default=3, help="saves")
    parser.add_argument("--steps", type=int, default=6, help="after a save, enough to outlast its writing")
    parser.add_argument("--at-once", action="store_true", help="save with no writing thread")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    accel.get_accelerator().tune_process()  # As `accel train` does.
    builder = ModelBuilder(make_config("gpt2", layers=9, hidden=768, heads=12, seq_len=32))
    engine, ids = accel.prepare(builder, precision="fp32"), torch.arange(32)[None]
    saver = None
    if not args.at_once:
        from accel.engines.saving.background import BackgroundSaver

        saver = BackgroundSaver()

    def train(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            float(engine.train_step(ids, lambda model, rows: model(rows, labels=rows)))
        if saver:
            saver.wait()
        return time.perf_counter() - began

    train(2)
    calls, stalls = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint")
        for _ in range(args.repeat):
            undisturbed, began = train(args.steps), time.perf_counter()
            if saver:
                saver.save(lambda: engine.save(path))
            else:
                engine.save(path)
            calls.append(time.perf_counter() - began)
            stalls.append(calls[-1] + train(args.steps) - undisturbed)
            shutil.rmtree(path)
    print(f"{sum(shape.numel() for shape in builder.shapes.values()):,} parameters, {args.threads} thread(s)")
    print(f"{args.steps} steps with no save: {undisturbed:.2f} s")
    for name, seconds in (("the call", calls), ("the stall", stalls)):
        print(f"{name}: median {median(seconds):.2f} s of {', '.join(f'{one:.2f}' for one in seconds)}")


if __name__ == "__main__":
    main()
