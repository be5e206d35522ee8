"""Count the work in one training step on a simulated card, for accel and its peers. It measures no speed."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.counts.measure import Record, measure
from benchmarks.speed.report import CONTESTANTS
from benchmarks.speed.workloads import WORKLOADS

_WORKLOADS = ("bert", "vocab", "finetune")
# A simulator generates no compiled code, and cannot run Liger's.
_UNCOUNTED = ("plain_compiled", "liger")
_HEADER = """\
| contestant | matmul GFLOP | of necessary | GB moved | launches | host waits | peak MiB | of Accelerate's |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--on", choices=("sim-cuda", "sim-npu"), default="sim-cuda")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=_WORKLOADS, help="workloads to count")
    counted = [name for name in CONTESTANTS if name not in _UNCOUNTED]
    parser.add_argument(
        "--contestants", nargs="+", choices=counted, default=counted, help="default: all that a workload has"
    )
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument(
        "--computed", action="store_true", help="compute every value, and not only shapes (slower)"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/counts"), help="folder for the results")
    return parser.parse_args(words)


def count(workload: str, options: argparse.Namespace) -> dict[str, Record | str]:
    """Each contestant's counts, or why it failed."""
    entered = {WORKLOADS[workload].ours, *(name for heat in WORKLOADS[workload].heats for name in heat)}
    records: dict[str, Record | str] = {}
    for name in (name for name in options.contestants if name in entered):
        print(f"counting {name} on {workload}", file=sys.stderr, flush=True)
        try:
            records[name] = measure(options.on, workload, name, options.precision, options.computed)
        except Exception as error:  # A peer may fail in any way, and the others still count.
            records[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return records


def render(workload: str, records: dict[str, Record | str]) -> str:
    necessary, baseline = WORKLOADS[workload].necessary_flops(), records.get("accelerate")
    lines = [
        f"## {workload}",
        "",
        f"{WORKLOADS[workload]}. A step needs {necessary / 1e9:.1f} GFLOP.",
        "",
        _HEADER,
    ]
    for name, record in records.items():
        if isinstance(record, Record):
            cells = (
                CONTESTANTS[name],
                f"{record.matmul_flops / 1e9:.1f}",
                f"{record.matmul_flops / necessary:.0%}",
                f"{record.bytes_moved / 1e9:.1f}",
                f"{record.launches:,}",
                str(sum(record.host_waits.values())),
                f"{record.peak_bytes / 2**20:,.0f}",
                f"{record.peak_bytes / baseline.peak_bytes:.0%}" if isinstance(baseline, Record) else "",
            )
            lines.append(f"| {' | '.join(cells)} |")
    failures = [
        f"\n{CONTESTANTS[name]} failed. {why}" for name, why in records.items() if isinstance(why, str)
    ]
    return "\n".join([*lines, *failures])


def main(words: list[str] | None = None) -> int:
    options = parse(words)
    results = {workload: count(workload, options) for workload in options.only}
    title = f"# Counts of one {options.precision} step on {options.on}\n\nThese are counts, not speeds."
    text = "\n\n".join([title, *(render(*result) for result in results.items())]) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"{options.on}.md").write_text(text, "utf-8")
    (options.out / f"{options.on}.json").write_text(json.dumps(results, default=asdict, indent=1), "utf-8")
    print(text)
    return int(any(isinstance(record, str) for records in results.values() for record in records.values()))


if __name__ == "__main__":
    sys.exit(main())
