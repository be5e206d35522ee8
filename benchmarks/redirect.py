"""What `accel.redirect_cuda` adds to each torch call. Run with `python -m benchmarks.redirect`."""

import time
import timeit

import torch

import accel

CALLS = 50_000


def microseconds_per_call() -> float:
    x = torch.ones(4)
    return min(timeit.repeat(lambda: x + x, timer=time.process_time, number=CALLS)) / CALLS * 1e6


def main() -> None:
    plain = microseconds_per_call()
    with accel.redirect_cuda("cpu"):
        redirected = microseconds_per_call()
    print(f"one addition: {plain:.1f} µs plain, {redirected:.1f} µs redirected")


if __name__ == "__main__":
    main()
