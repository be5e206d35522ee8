"""Time and peak memory of tokenising corpora of several sizes, each in a fresh process with an empty cache.

python -m benchmarks.tokenise --tokenizer bytes chars --megabytes 100 1000
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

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


def measure(corpus: Path, tokenizer: str) -> tuple[float, float, float, float]:
    """Wall and CPU seconds, peak MiB, and the wall seconds of a second start."""
    settings = Settings(data=(str(corpus),), tokenizer=tokenizer)
    if tokenizer != "chars":
        load_tokenizer(tokenizer)  # a download is not tokenising
    with tempfile.TemporaryDirectory(dir=corpus.parent) as cache:
        os.environ["ACCEL_CACHE"] = cache
        wall, cpu = time.perf_counter(), time.process_time()
        load_data(settings)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        again = time.perf_counter()
        load_data(settings)
        return wall, cpu, peak, time.perf_counter() - again


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", nargs="+", default=["bytes", "chars"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--repeat", type=int, default=1, help="report the run with the median wall time")
    args = parser.parse_args()
    print("| tokenizer | MB | wall s | CPU s | peak MiB | cached start s | wall ratio | CPU ratio |")
    print("|---" * 8 + "|")
    smallest: dict[str, tuple[float, float]] = {}
    for megabytes in sorted(args.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder, "corpus.txt")
            write_corpus(corpus, megabytes)
            for tokenizer in args.tokenizer:
                with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                    runs = [pool.apply(measure, (corpus, tokenizer)) for _ in range(args.repeat)]
                wall, cpu, peak, again = sorted(runs)[len(runs) // 2]
                first_wall, first_cpu = smallest.setdefault(tokenizer, (wall, cpu))
                print(
                    f"| {tokenizer} | {megabytes} | {wall:.2f} | {cpu:.2f} | {peak:.0f} | {again:.2f} "
                    f"| {wall / first_wall:.1f} | {cpu / first_cpu:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
