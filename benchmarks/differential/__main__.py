"""python -m benchmarks.differential --cases 1000 --backends cpu sim-npu

Exits 1 if a script fails, or ends more than 1e-4 from its plain loop.
"""

import argparse
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

from accel.testing import RankError, run_ranks
from benchmarks.differential.compare import judge, worst
from benchmarks.differential.scripts import ENGINES


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backends", nargs="+", default=["cpu"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for one launch of ranks")
    args = parser.parse_args()

    launches = list(product(args.backends, args.ranks))
    total: Counter[str] = Counter()
    for number, (backend, ranks) in enumerate(launches):
        seeds = list(range(args.first, args.first + args.cases))[number :: len(launches)]
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (seeds, tuple(args.engines), Path(scratch))
            try:
                verdicts = worst(run_ranks(judge, ranks, *arguments, backend=backend, timeout=args.timeout))
            except RankError as error:
                print(f"{backend}, {ranks} ranks: {error}", flush=True)
                total["not run"] += len(seeds)
                continue
        total.update(verdict for verdict, _ in verdicts.values())
        print(f"{backend}, {ranks} ranks:")
        for (verdict, reason), count in sorted(Counter(verdicts.values()).items()):
            print(f"  {count:4} {verdict}: {reason}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in total.most_common()))
    return int(bool(total["different"] or total["not run"]))


if __name__ == "__main__":
    sys.exit(main())
