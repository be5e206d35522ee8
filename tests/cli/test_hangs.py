import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from accel.engines.base import Engine
from accel.launchers.processes.heartbeat import FOLDER_VARIABLE, RECORD
from accel.launchers.processes.watchdog import Watchdog, shortened
from accel.launchers.training.recipe import Recipe
from tests.cli.support import environment, is_gone, losses, rows, spawn, wait_for

RANK = """
import os, sys, time
from accel.launchers.processes.heartbeat import Heartbeat

def stuck_reading_data():
    time.sleep(600)

exec(compile("def all_reduce(): time.sleep(600)", "/lib/torch/distributed/distributed_c10d.py", "exec"))
heart = Heartbeat(0.5)
with heart.connected(), heart.timed():
    with heart.timed(False):
        print(flush=True)
        sys.stdin.read()
    stuck_reading_data() if os.environ["RANK"] == "1" else all_reduce()
"""


def test_long_work_is_waited_for_and_the_rank_that_is_not_waiting_is_named(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK],
            env=environment(RANK=str(rank), **{FOLDER_VARIABLE: str(tmp_path)}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            rank.stdout.readline()
        watchdog = Watchdog(tmp_path, {number: rank.pid for number, rank in enumerate(ranks)}, False)
        for _ in range(4):
            time.sleep(0.3)
            assert watchdog.verdict() is None
        for rank in ranks:
            rank.stdin.close()
        verdict = wait_for(watchdog.verdict)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert "in stuck_reading_data\naccel: rank 1 has made no progress for 0.5 s" in verdict
    assert "all_reduce" not in verdict


def test_only_passes_of_the_model_are_timed_and_each_has_its_own_beat(train, tmp_path, monkeypatch):
    seen = {}

    def note_what_the_launcher_reads(owner, name):
        original = getattr(owner, name)

        def noting(*args, **options):
            seen.setdefault(name, []).append(RECORD.unpack((tmp_path / "0.beat").read_bytes()))
            return original(*args, **options)

        monkeypatch.setattr(owner, name, noting)

    note_what_the_launcher_reads(Recipe, "read_data")
    for name in ("save", "train_step", "eval_step"):
        note_what_the_launcher_reads(Engine, name)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    train("run", "--save-every", 4, "--split", 1, 1, 0)
    patient = {name: {record[2] for record in records} for name, records in seen.items()}
    assert patient == {"read_data": {True}, "save": {True}, "train_step": {False}, "eval_step": {False}}
    assert len({beats for beats, _, _ in seen["eval_step"]}) == len(seen["eval_step"]) > 10


def test_a_stopped_rank_is_named_and_the_job_restarts(train, recipe):
    def newest_step():
        assert launcher.poll() is None, launcher.communicate()
        return max((int(path.name[5:]) for path in Path("run").glob("checkpoints/step-*")), default=0)

    def stop_rank_1():
        ranks = psutil.Process(launcher.pid).children()
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").suspend()
        return ranks

    endless = ["--steps", 100_000, "--save-every", 3, "--precision", "fp32"]
    launcher = spawn(
        *recipe, *endless, "--nproc", 2, "--max-restarts", 1, "--hang-timeout", 4, "--out", "run"
    )
    try:
        wait_for(newest_step)
        ranks = stop_rank_1()
        wait_for(lambda: all(is_gone(rank.pid) for rank in ranks))
        reached = newest_step()
        wait_for(lambda: newest_step() > reached)
        stop_rank_1()
        launcher.terminate()
        _, err = launcher.communicate(timeout=120)
    finally:
        launcher.kill()
    assert launcher.returncode == 0 and "rank 1 has been stopped by a signal for 4 s" in err
    assert "Stack of rank 1" in err and "loop.py" in err
    train("whole", *endless, "--stop-at", len(rows("run")))
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-4)


def test_a_second_signal_ends_a_job_whatever_its_ranks_do():
    Path("deaf.py").write_text(
        "import os, signal, time\nsignal.signal(signal.SIGTERM, lambda *_: print('heard'))\n"
        "print(os.getpid())\ntime.sleep(600)"
    )
    launcher = spawn("launch", "--nproc", 1, "deaf.py")
    try:
        rank = int(launcher.stdout.readline())
        launcher.terminate()
        assert launcher.stdout.readline() == "heard\n"
        time.sleep(1.1)
        assert launcher.poll() is None
        launcher.terminate()
        launcher.communicate(timeout=60)
    finally:
        launcher.kill()
    assert launcher.returncode == 128 + signal.SIGTERM and is_gone(rank)


def test_a_deep_stack_still_shows_the_place_in_the_training_loop():
    loop = '  File "/lib/accel/launchers/training/loop.py", line 9 in run'
    deep = [f'  File "/lib/torch/nn/module.py", line {line} in call' for line in range(40)]
    assert shortened([loop, *deep]) == [loop, "  ...", *deep[-12:]]
    assert shortened([loop, *deep[:11]]) == [loop, *deep[:11]]
