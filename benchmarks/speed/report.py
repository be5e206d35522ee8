"""Records as Markdown: a table for each workload, and one of the targets."""

import statistics
from collections.abc import Iterator

from benchmarks.speed.race import Record
from benchmarks.speed.workloads import WORKLOADS

Records = dict[str, Record]

CONTESTANTS = {
    "accel_train": "accel's own class",
    "accel_fused": "Transformers under accel, fused",
    "accelerate": "Transformers under Accelerate",
    "deepspeed": "Transformers under DeepSpeed",
    "padding_free": "Transformers under Accelerate, padding-free",
    "liger": "Transformers under Accelerate, with Liger",
    "plain_eager": "plain loop",
    "plain_compiled": "plain loop, compiled",
}
_SPEED_UPS = {"small": 1.6, "vocab": 1.8, "bert": 5.0, "bert-dropout": 4.0, "finetune": 2.3}
_MEMORY_SHARES = {"vocab": 0.5, "finetune": 0.6}
_SAME_LOSS = 1e-4


def render(results: dict[str, Records], matmul_flops: float, precision: str) -> str:
    sections = [_table(["measure", "target", "result", "met"], list(_targets(results, precision)))]
    sections += [_workload(name, results[name], matmul_flops) for name in WORKLOADS if name in results]
    failures = [(name, record.error) for records in results.values() for name, record in records.items()]
    sections += dict.fromkeys(f"`{name}` did not run: {error}" for name, error in failures if error)
    return "\n\n".join(sections) + "\n"


def _workload(name: str, records: Records, matmul_flops: float) -> str:
    flops, ours = WORKLOADS[name].necessary_flops(), records[WORKLOADS[name].ours]
    title = f"`{name}`: {WORKLOADS[name]}."
    if ours.error or records["matmul"].error:
        return title
    rate = matmul_flops / records["matmul"].median
    rows = [
        [
            label,
            _time(record),
            "" if record is ours else _spread(_ratios(record, ours), "{:.2f}", "×"),
            f"{flops / record.median / rate:.0%}",
            _megabytes(record),
            "" if record is ours or WORKLOADS[name].dropout else f"{_loss_gap(record, ours):.0e}",
        ]
        for key, label in CONTESTANTS.items()
        if (record := records.get(key)) and not record.error
    ]
    header = ["", "step", "accel's speed-up", "share of the matmul rate", "peak memory", "loss differs by"]
    floor = f"{flops / rate * 1e3:,.0f} ms at the matmul rate of {rate / 1e9:,.0f} GFLOP/s"
    return f"{title}\nA step needs {flops / 1e9:.1f} GFLOP: {floor}.\n\n{_table(header, rows)}"


def _targets(results: dict[str, Records], precision: str) -> Iterator[list[str]]:
    ran = {part: {n: r for n, r in records.items() if not r.error} for part, records in results.items()}
    for name in WORKLOADS:
        yield from _workload_targets(name, ran.get(name, {}), precision)
    if len(pair := ran.get("prepare", {})) == 2:
        extra = [100 * (ratio - 1) for ratio in _ratios(pair["plain_prepared"], pair["plain_eager"])]
        measure = "`accel.prepare` on the plain `small` model, against its bare loop"
        yield _row(measure, "at most +2%", _spread(extra, "{:+.1f}", "%"), statistics.median(extra) <= 2)
    if len(pair := ran.get("lamb", {})) == 2:
        theirs, ours = pair["timm_lamb"], pair["accel_lamb"]
        ratios = _ratios(theirs, ours)
        times = f"{ours.median * 1e3:,.0f} ms against {theirs.median * 1e3:,.0f} ms"
        result = f"{_spread(ratios, '{:.2f}', '×')}: {times}"
        yield _row("LAMB update of BERT-base, against timm's", "2×", result, statistics.median(ratios) >= 2)
    if record := ran.get("help", {}).get("help"):
        yield _row("`accel --help`", "under 300 ms", _time(record), record.median < 0.3)
    if len(runs := ran.get("growth", {})) == 3:
        for name, what in (("steps", "the steps"), ("batch", "the batch, at the same micro-batch")):
            change = runs[name].peak_bytes / runs["base"].peak_bytes - 1
            result = f"{change:+.1%}: {_megabytes(runs[name])} against {_megabytes(runs['base'])}"
            yield _row(
                f"peak memory of `accel train` at ten times {what}", "within 10%", result, abs(change) <= 0.1
            )


def _workload_targets(name: str, ran: Records, precision: str) -> Iterator[list[str]]:
    ours = ran.get(WORKLOADS[name].ours)
    peers = {key: record for key, record in ran.items() if key in CONTESTANTS and record is not ours}
    if not ours or not peers:
        return
    if main := peers.get("accelerate"):
        ratios, target = _ratios(main, ours), _SPEED_UPS[name]
        result = _spread(ratios, "{:.2f}", "×")
        yield _row(
            f"`{name}`, against Accelerate", f"{target:g}×", result, statistics.median(ratios) >= target
        )
        if limit := _MEMORY_SHARES.get(name):
            share = ours.peak_bytes / main.peak_bytes
            measure = f"`{name}`, peak memory against Accelerate's"
            yield _row(measure, f"at most {limit:.0%}", f"{share:.0%}", share <= limit)
    rivals = peers.keys() - {"accelerate", "accel_train", "accel_fused"}
    if others := {key: _ratios(peers[key], ours) for key in rivals}:
        best = min(others, key=lambda key: statistics.median(others[key]))
        result = f"{_spread(others[best], '{:.2f}', '×')}: {CONTESTANTS[best]}"
        yield _row(
            f"`{name}`, against the best other peer", "ahead", result, statistics.median(others[best]) > 1
        )
    if precision == "fp32" and not WORKLOADS[name].dropout:
        gap = max(_loss_gap(record, ours) for record in peers.values())
        measure = f"`{name}`, loss against every peer's over {len(ours.losses)} steps"
        yield _row(measure, "within 1e-04", f"{gap:.0e}", gap <= _SAME_LOSS)


def _ratios(slower: Record, faster: Record) -> list[float]:
    """Turn by turn, which cancels the machine's drift."""
    return [a / b for a, b in zip(slower.seconds, slower.beside or faster.seconds, strict=True)]


def _loss_gap(one: Record, other: Record) -> float:
    gaps = [abs(a / b - 1) for a, b in zip(one.losses, other.losses, strict=True)]
    return max(gap if gap >= 0 else float("inf") for gap in gaps)


def _spread(values: list[float], form: str, unit: str) -> str:
    """The median, and the quartiles in brackets."""
    low, middle, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return f"{form.format(middle)}{unit} ({form.format(low)} to {form.format(high)})"


def _time(record: Record) -> str:
    form = "{:.1f}" if record.median < 0.1 else "{:,.0f}"
    return _spread([seconds * 1e3 for seconds in record.seconds], form, " ms")


def _megabytes(record: Record) -> str:
    return f"{record.peak_bytes / 1e6:,.0f} MB"


def _row(measure: str, target: str, result: str, met: bool) -> list[str]:
    return [measure, target, result, "yes" if met else "**no**"]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
