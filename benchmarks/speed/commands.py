"""Measurements of the `accel` command itself."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.race import Record
from benchmarks.speed.workloads import WORKLOADS

# Runs the command, then prints the device's peak memory as its last line.
_TRAIN = """
import sys, accel
from accel.launchers.cli import main
status = main(sys.argv[1:])
print(accel.get_accelerator().max_memory_allocated())
sys.exit(status)
"""


def help_time() -> Record:
    record = Record()
    for _ in range(15):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "accel", "--help"], check=True, stdout=subprocess.DEVNULL)
        record.seconds.append(time.perf_counter() - start)
    return record


def growth(precision: str) -> dict[str, Record]:
    """Whole runs of `accel train` on the small model: as it is, and at ten times the steps or the batch."""
    rows, steps = WORKLOADS["small"].batch, 30
    runs = {"base": (steps, rows), "steps": (10 * steps, rows), "batch": (steps, 10 * rows)}
    print("accel train, with more steps and a larger batch", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.txt")
        data.write_text("".join(random.Random(0).choices([chr(48 + code) for code in range(65)], k=200_000)))
        flags = WORKLOADS["small"].settings() | {"data": data, "tokenizer": "chars", "precision": precision}
        return {
            name: _train(flags | {"steps": steps, "batch": batch, "micro_batch": rows}, Path(folder, name))
            for name, (steps, batch) in runs.items()
        }


def _train(flags: dict[str, object], out: Path) -> Record:
    words = [f"--{name.replace('_', '-')}={value}" for name, value in (flags | {"out": out}).items()]
    result = subprocess.run([sys.executable, "-c", _TRAIN, "train", *words], capture_output=True, text=True)
    if result.returncode:
        return Record(error=result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}")
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    tokens = int(str(flags["batch"])) * int(str(flags["seq_len"]))
    seconds = tokens / statistics.median(line["tokens_per_s"] for line in lines)
    return Record([seconds], [line["loss"] for line in lines], int(result.stdout.split()[-1]))
