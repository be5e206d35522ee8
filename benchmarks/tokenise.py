"""Time and peak memory of tokenising corpora of several sizes, each in a fresh process with an empty cache.

python -m benchmarks.tokenise --tokenizer bytes chars --megabytes 100 1000
"""

import argparse
import math
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from accel.launchers.data.dataset import load_data
from accel.launchers.data.tokenizer_files import load_tokenizer
from accel.plan.settings import Settings


def write_corpus(path: Path, megabytes: int) -> None:
    """Python's reference topics, repeated."""
    text = "".join(topics.values()).encode()
    with open(path, "wb") as file:
        while (left := megabytes * 10**6 - file.tell()) > 0:
            file.write(text[:left].decode(errors="ignore").encode().ljust(min(left, len(text))))
        os.fsync(file.fileno())


def write_parquet(path: Path, megabytes: int) -> None:
    """The same topics, one to a row, neither packed nor encoded by dictionary, in row groups of 100 MB."""
    import pyarrow.parquet

    rows = list(topics.values()) * math.ceil(10**8 / len("".join(topics.values()).encode()))
    table = pyarrow.table({"text": rows})
    table = table.slice(0, min(len(rows), len(rows) * megabytes // 100))
    with pyarrow.parquet.ParquetWriter(
        path, table.schema, compression="none", use_dictionary=False, write_batch_size=64
    ) as writer:
        for _ in range(max(1, megabytes // 100)):
            writer.write_table(table)
    os.sync()


class Cost(NamedTuple):
    wall: float
    user: float
    system: float
    peak_mib: float


def measure(corpus: Path, tokenizer: str) -> Cost:
    if tokenizer != "chars":
        load_tokenizer(tokenizer)  # a download is not tokenising
    with tempfile.TemporaryDirectory(dir=corpus.parent) as cache:
        os.environ["ACCEL_CACHE"] = cache
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
        load_data(Settings(data=(str(corpus),), tokenizer=tokenizer))
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    return Cost(
        wall, after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime, after.ru_maxrss / 1024
    )


def in_fresh_process(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", nargs="+", default=["bytes", "chars"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--repeat", type=int, default=3, help="rounds over all sizes; medians are reported")
    parser.add_argument("--parquet", action="store_true", help="read Parquet and not plain text")
    args = parser.parse_args()
    print("| tokenizer | MB | wall s | user s | system s | peak MiB | wall ratio | CPU ratio |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        corpora = {size: Path(folder, f"{size}.txt") for size in sorted(args.megabytes)}
        for size, corpus in corpora.items():
            in_fresh_process(write_parquet if args.parquet else write_corpus, corpus, size)
        for tokenizer in args.tokenizer:
            # The sizes take turns, so that a change in the machine's load reaches them alike.
            rounds = [
                [in_fresh_process(measure, path, tokenizer) for path in corpora.values()]
                for _ in range(args.repeat)
            ]
            costs = [Cost(*medians) for medians in np.median(rounds, axis=0)]
            for size, cost in zip(corpora, costs, strict=True):
                cpu_ratio = (cost.user + cost.system) / (costs[0].user + costs[0].system)
                print(
                    f"| {tokenizer} | {size} | {cost.wall:.2f} | {cost.user:.2f} | {cost.system:.2f} "
                    f"| {cost.peak_mib:.0f} | {cost.wall / costs[0].wall:.1f} | {cpu_ratio:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
