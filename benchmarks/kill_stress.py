"""Kill a run that saves at every step, at random moments, and check that each resume stays on its curve.

    python -m benchmarks.kill_stress [--kills 200] [--seed 0]

Half of the kills hit a run on one process and half a run on two. Ranks are forked from this process, which
has torch loaded, so that a start costs milliseconds and the kills land in training and saving.
"""

import argparse
import json
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

os.environ |= {"OMP_NUM_THREADS": "1", "ACCEL_BACKEND": "cpu"}  # A process with threads cannot fork safely.

from accel.checkpoint import Checkpoint
from accel.launchers.cli import main as accel
from accel.launchers.training.folder import RunFolder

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
    duration, final = time.monotonic() - began, Checkpoint(whole.checkpoint(STEPS))
    tally: Counter[str] = Counter()
    while tally["kills"] < kills:
        folder = RunFolder(scratch / f"killed-{processes}-{tally['runs']}")
        while tally["kills"] < kills and not folder.checkpoint(STEPS).exists():
            before = set(folder.checkpoint_root.glob(".step-*"))
            pids = start([*command, str(folder.path)], processes, log)
            time.sleep(chance.uniform(0, duration / 3))
            chance.shuffle(pids)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                time.sleep(chance.uniform(0, 0.02))  # The other rank runs on alone for a moment.
            code = wait(pids)[0]
            require(code in (0, -signal.SIGKILL), f"a resumed run exited with code {code}", log)
            tally["kills"] += code != 0
            tally["inside a save"] += bool(set(folder.checkpoint_root.glob(".step-*")) - before)
            for path in folder.checkpoints():
                Checkpoint(path).verify()
        require(not any(wait(start([*command, str(folder.path)], processes, log))), "the last resume", log)
        require(curve(folder) == curve(whole), f"{folder.path.name} left the uninterrupted curve", log)
        ours = Checkpoint(folder.checkpoint(STEPS))
        require(all(ours.weight(name).equal(final.weight(name)) for name in final.names), "the weights", log)
        require(len(os.listdir(folder.checkpoint_root)) == 2, "leftovers among the checkpoints", log)
        tally["runs"] += 1
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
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


if __name__ == "__main__":
    main()
