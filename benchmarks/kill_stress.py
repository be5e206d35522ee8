"""Harm a run that saves at every step, at random moments, and check that each resume stays on its curve.

    python -m benchmarks.kill_stress [--kills 940] [--stops 60] [--seed 0]

Half of the kills hit a run on one process, and half a run on two. Those ranks are forked from this process,
which has torch loaded, so that a start costs milliseconds and the kills land in training and saving.
A stop sends SIGSTOP to one of two ranks under accel's launcher, which must name it and restart the job.
Every checkpoint is written in the background, small though it is.
"""

import argparse
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

os.environ |= {"OMP_NUM_THREADS": "1", "ACCEL_BACKEND": "cpu"}  # A process with threads cannot fork safely.

import psutil

from accel.checkpoint import Checkpoint
from accel.engines.saving import background
from accel.launchers.cli import main as accel
from accel.launchers.training.folder import RunFolder, step_of

background.SMALL_BYTES = 0
# The same for ranks that a launcher starts.
RANK_PROGRAM = """
import sys
from accel.engines.saving import background
from accel.launchers.cli import main
background.SMALL_BYTES = 0
sys.exit(main(sys.argv[1:]))
"""
STOPS_IN_A_RUN = 3
STEPS = 40
RECIPE = (
    f"--layers 2 --hidden 64 --heads 2 --seq-len 16 --dropout 0.1 --batch 5 --steps {STEPS} --warmup 5 "
    "--schedule cosine --clip 1 --split 90 10 0 --save-every 1 --eval-every 7 --keep 2 --resume"
).split()


def start(command: list[str], processes: int, log: Path) -> list[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sys.stdout.flush()
    pids = []
    for rank in range(processes):
        if pid := os.fork():
            pids.append(pid)
            continue
        try:
            file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(file, 1)
            os.dup2(file, 2)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(processes))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os._exit(accel(command))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return pids


def wait(pids: list[int]) -> list[int]:
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def curve(folder: RunFolder) -> list[list[float | None]]:
    rows = map(json.loads, folder.metrics.read_text().splitlines())
    return [[row.get(name) for name in ("step", "loss", "lr", "grad_norm", "val_loss")] for row in rows]


def require(condition: bool, what: str, log: Path) -> None:
    if not condition:
        sys.exit(f"FAILED: {what}\n{log.read_text()[-3000:]}")


def stress(
    scratch: Path, command: list[str], processes: int, kills: int, chance: random.Random
) -> Counter[str]:
    log = scratch / "log"
    whole = RunFolder(scratch / f"whole-{processes}")
    began = time.monotonic()
    require(not any(wait(start([*command, str(whole.path)], processes, log))), "the whole run", log)
    duration = time.monotonic() - began
    tally: Counter[str] = Counter()
    while tally["kills"] < kills:
        folder = RunFolder(scratch / f"killed-{processes}-{tally['runs']}")
        while tally["kills"] < kills and not folder.checkpoint(STEPS).exists():
            before = set(folder.checkpoint_root.glob(".step-*.partial"))
            pids = start([*command, str(folder.path)], processes, log)
            time.sleep(chance.uniform(0, duration / 3))
            chance.shuffle(pids)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                time.sleep(chance.uniform(0, 0.02))  # The other rank runs on alone for a moment.
            code = wait(pids)[0]
            require(code in (0, -signal.SIGKILL), f"a resumed run exited with code {code}", log)
            tally["kills"] += code != 0
            tally["inside a save"] += bool(set(folder.checkpoint_root.glob(".step-*.partial")) - before)
            for path in folder.checkpoints():
                Checkpoint(path).verify()
        require(not any(wait(start([*command, str(folder.path)], processes, log))), "the last resume", log)
        require_same(folder, whole, log)
        tally["runs"] += 1
    return tally


def stop_ranks(scratch: Path, command: list[str], stops: int, chance: random.Random) -> Counter[str]:
    (scratch / "rank.py").write_text(RANK_PROGRAM)
    tally: Counter[str] = Counter()
    while tally["stops"] < stops:
        folder, log = RunFolder(scratch / f"stopped-{tally['runs']}"), scratch / "stopped.log"
        words = ["launch", "--nproc", "2", "--max-restarts", str(STOPS_IN_A_RUN), str(scratch / "rank.py")]
        words += [*command, str(folder.path), "--hang-timeout", "4"]
        with log.open("w") as file:
            launcher = subprocess.Popen([sys.executable, "-m", "accel", *words], stdout=file, stderr=file)
        stopped = []
        for _ in range(min(STOPS_IN_A_RUN, stops - tally["stops"])):
            target = newest_step(folder) + chance.randint(1, STEPS // 5)
            while newest_step(folder) < target and launcher.poll() is None:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.05))
            with suppress(psutil.NoSuchProcess, IndexError):  # The run may have reached its end.
                ranks = psutil.Process(launcher.pid).children()
                rank = chance.choice(ranks)
                number = rank.environ()["RANK"]
                rank.suspend()
                stopped.append(number)
                tally["inside a save"] += any(folder.checkpoint_root.glob(".step-*.partial"))
                psutil.wait_procs(ranks, timeout=120)
        require(launcher.wait(600) == 0, "the job with stopped ranks", log)
        named = re.findall(r"rank (\d) has been stopped", log.read_text())
        require(named == stopped, f"ranks {stopped} were stopped, and {named} were named", log)
        require_same(folder, RunFolder(scratch / "whole-2"), log)
        tally += Counter(stops=len(stopped), runs=1)
    return tally


def newest_step(folder: RunFolder) -> int:
    return max(map(step_of, folder.checkpoints()), default=0)


def require_same(folder: RunFolder, whole: RunFolder, log: Path) -> None:
    require(curve(folder) == curve(whole), f"{folder.path.name} left the uninterrupted curve", log)
    ours, final = (Checkpoint(run.checkpoint(STEPS)) for run in (folder, whole))
    require(all(ours.weight(name).equal(final.weight(name)) for name in final.names), "the weights", log)
    kept, expected = (sorted(os.listdir(run.checkpoint_root)) for run in (folder, whole))
    require(kept == expected, f"the checkpoints are {kept}, not {expected}", log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=940, help="runs to end with SIGKILL")
    parser.add_argument("--stops", type=int, default=60, help="ranks to stop; each costs a whole restart")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["ACCEL_CACHE"] = str(scratch / "cache")
        (scratch / "text.txt").write_text(topics["types"][:3000], "utf-8")
        command = ["train", *RECIPE, "--data", str(scratch / "text.txt"), "--out"]
        # One step here loads everything that the ranks would each import.
        if accel([*command, str(scratch / "warm-up"), "--stop-at", "1"]):
            sys.exit("FAILED: the recipe does not train")
        for processes in (2, 1):
            tally = stress(scratch, command, processes, args.kills // 2, random.Random(args.seed))
            print(
                f"{processes} process(es): {tally['kills']} kills, {tally['inside a save']} inside a save, "
                f"over {tally['runs']} runs; every curve and final weight is bit-identical",
                flush=True,
            )
        tally = stop_ranks(scratch, command, args.stops, random.Random(args.seed))
        print(
            f"2 processes: {tally['stops']} stopped ranks, {tally['inside a save']} inside a save, "
            f"each named and restarted, over {tally['runs']} runs; "
            "every curve and final weight is bit-identical"
        )


if __name__ == "__main__":
    main()
