"""Time accel against its peers on the backend in force, and check the speed and memory targets."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.speed import commands
from benchmarks.speed.race import Record, race
from benchmarks.speed.report import CONTESTANTS, render
from benchmarks.speed.workloads import WORKLOADS

PARTS = (*WORKLOADS, "prepare", "lamb", "help", "growth")
PEERS = list(CONTESTANTS)


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run (default: all)")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="peers to run (default: all)"
    )
    parser.add_argument(
        "--rounds", type=int, default=2, help="fresh processes for each contestant (default 2)"
    )
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/speed"), help="folder for speed.md and speed.json"
    )
    options = parser.parse_args(words)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def in_heats(part: str, options: argparse.Namespace) -> dict[str, Record]:
    """accel runs in every heat, and its own figures are those of the first."""
    import accel

    workload, on_host = WORKLOADS[part], accel.get_accelerator().capabilities.host_memory
    wanted = set(options.peers) - ({"liger"} if on_host else set())
    heats = [[name for name in heat if name in wanted] for heat in workload.heats]
    records: dict[str, Record] = {}
    for heat in [heat for heat in heats if heat] or [[]]:
        names = [workload.ours, *heat, *([] if records else ["matmul"])]
        ran = race(names, part, options.precision, options.rounds, workload.turns, workload.steps)
        for name in heat if not ran[workload.ours].error else ():
            ran[name].beside = ran[workload.ours].seconds
        records = ran | records
    return records


def measure(part: str, options: argparse.Namespace) -> dict[str, Record]:
    shared = (options.precision, options.rounds)
    if part in WORKLOADS:
        return in_heats(part, options)
    if part == "prepare":
        # Two processes running the same code can differ by the 2% in question, so this takes more of them.
        return race(["plain_prepared", "plain_eager"], "small", options.precision, 2 * options.rounds, 20, 3)
    if part == "lamb":
        return race(["accel_lamb", "timm_lamb"], "bert", *shared, turns=5, steps=1)
    return {"help": commands.help_time()} if part == "help" else commands.growth(options.precision)


def installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def main(words: list[str] | None = None) -> int:
    options = parse(words)
    import torch

    import accel
    from benchmarks.speed.contestants import matmul_side

    hw = accel.get_accelerator()
    versions = ", ".join(map(installed, ("torch", "transformers", "accelerate", "deepspeed", "timm")))
    hardware = f"{hw.capabilities.hardware} ({hw.name}), {torch.get_num_threads()} threads"
    setting = f"{hardware}, {options.precision}; {versions}."
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Record]] = {}
    for part in options.only:
        results[part] = measure(part, options)
        # After every part, so that an interrupted run keeps what it has.
        report = f"{setting}\n\n{render(results, 2 * matmul_side() ** 3, options.precision)}"
        raw = {"setting": setting, "results": results}
        (options.out / "speed.md").write_text(report, "utf-8")
        (options.out / "speed.json").write_text(json.dumps(raw, default=asdict) + "\n", "utf-8")
    print(report)
    return int(any(record.error for records in results.values() for record in records.values()))


if __name__ == "__main__":
    sys.exit(main())
