"""Runs many scripts in one launch of ranks, and judges each against its plain loop."""

import logging
import warnings
from pathlib import Path

import torch

import accel
from accel.parallel import world
from benchmarks.differential.scripts import ENGINES, Script, draw, run_accel, run_plain

TOLERANCE = 1e-4
# A refusal counts only if it is one of these, each of which names its cause. Any other error is a fault.
REFUSALS = ("needs whole tensors", "cannot offload the scalar", "write is lost")


def engines_here(wanted: tuple[str, ...]) -> list[str]:
    """Those of `wanted` that this backend can run on this many ranks."""
    usable = []
    for name in wanted:
        try:
            accel.prepare(torch.nn.Linear(2, 2), precision="fp32", **ENGINES[name])
        except accel.AccelError:
            continue
        usable.append(name)
    return usable


def judge(seeds: list[int], wanted: tuple[str, ...], scratch: Path) -> dict[int, tuple[str, str]]:
    """Each seed's verdict, "equal", "refused" or "different", and the reason. It runs on every rank."""
    logging.getLogger("accel").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    engines = engines_here(wanted)
    return {seed: verdict_of(draw(seed, engines), scratch / str(seed)) for seed in seeds}


def verdict_of(script: Script, folder: Path) -> tuple[str, str]:
    try:
        outcome = run_accel(script, folder)
    except Exception as error:
        said = str(error) if isinstance(error, accel.AccelError) else ""
        if reason := next((reason for reason in REFUSALS if reason in said), None):
            return "refused", reason
        # The ranks may be out of step from here on.
        raise RuntimeError(f"{script} failed on {world.size()} ranks") from error
    try:
        torch.testing.assert_close(outcome, run_plain(script), rtol=0, atol=TOLERANCE)
    except AssertionError as difference:
        return "different", f"{script}: {' '.join(str(difference).split())}"
    return "equal", script.engine


def worst(by_rank: list[dict[int, tuple[str, str]]]) -> dict[int, tuple[str, str]]:
    """A script is different if it is so on any rank."""
    return {seed: min(verdicts[seed] for verdicts in by_rank) for seed in by_rank[0]}
