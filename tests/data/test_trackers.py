import json
import os
import shutil
import socket
import struct
import sys

import pytest

from accel.launchers.trackers import Trackers
from accel.plan.settings import Settings


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The real library, offline, with an empty home and a server address on loopback."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        import wandb

        yield wandb
        wandb.teardown()


def become_rank(monkeypatch, rank):
    for name, value in {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": rank % 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))


def train(settings, folder, steps, loss=lambda step: 1 / step):
    with Trackers(settings, folder, first_step=steps[0]) as trackers:
        for step in steps:
            trackers.log(step, {"step": step, "loss": loss(step), "grad_norm": None})


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def wandb_records(path):
    """A .wandb file is a LevelDB log: 32 KiB blocks of chunks, each after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) and left < 7:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, place)
        pending, place = pending + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    settings = Settings(tracker=("tensorboard",), job_name="../my job")
    train(settings, tmp_path, [1, 2, 3], loss=lambda step: 9)
    train(settings, tmp_path, [3, 4], loss=lambda step: step)
    (job,) = (tmp_path / "tensorboard").iterdir()
    assert job.name == "_my_job"
    assert scalars(job, "loss") == [(1, 9), (2, 9), (3, 3), (4, 4)]


def test_other_ranks_log_nothing_without_a_group(tmp_path, monkeypatch, wandb):
    become_rank(monkeypatch, 2)
    train(Settings(tracker=("tensorboard", "wandb")), tmp_path / "run", [1])
    assert not (tmp_path / "run").exists()


def test_wandb_gets_names_settings_and_curve(tmp_path, wandb):
    train(
        Settings(tracker=("wandb",), wandb_project="plays", wandb_team="us", lr=0.25),
        tmp_path / "first",
        [1, 2],
    )
    (file,) = tmp_path.glob("first/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.entity, run.display_name) == ("plays", "us", "first")
    assert values(run.config.update)["lr"] == 0.25
    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert [(line["_step"], line["loss"]) for line in history] == [(1, 1), (2, 0.5)]


def test_a_wandb_group_has_a_run_per_rank_and_statistics_per_machine(tmp_path, monkeypatch, wandb):
    runs = []
    for rank, first_step in ((1, 1), (2, 1), (2, 5)):
        become_rank(monkeypatch, rank)
        with Trackers(Settings(tracker=("wandb",), wandb_group="job"), tmp_path, first_step) as trackers:
            run = trackers._open["wandb"].run
            runs.append((run.name, run.group, run.settings.x_disable_stats, run.id))
    host = socket.gethostname()
    assert [run[:3] for run in runs[:2]] == [(f"{host}-1", "job", True), (f"{host}-2", "job", False)]
    assert runs[0][3] != runs[1][3] == runs[2][3]


def test_wandb_without_a_login_is_skipped_in_one_line(tmp_path, monkeypatch, wandb, capfd):
    monkeypatch.delenv("WANDB_MODE")
    train(Settings(tracker=("wandb",)), tmp_path / "run", [1, 2])
    (line,) = capfd.readouterr().err.splitlines()
    assert "wandb is skipped" in line and "wandb login" in line


def test_a_missing_library_leaves_the_other_tracker_working(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(Settings(tracker=("wandb", "tensorboard"), job_name="job"), tmp_path, [1])
    assert "pip install wandb" in capsys.readouterr().err
    assert scalars(tmp_path / "tensorboard" / "job", "loss") == [(1, 1)]


def test_a_tracker_that_breaks_is_dropped_with_one_line(tmp_path, capsys):
    with Trackers(Settings(tracker=("tensorboard",)), tmp_path) as trackers:
        trackers._open["tensorboard"].writer.close()
        shutil.rmtree(tmp_path / "tensorboard")
        (tmp_path / "tensorboard").write_text("now a file, so the writer cannot open again")
        for step in (1, 2):
            trackers.log(step, {"loss": 1.0})
    (line,) = capsys.readouterr().err.splitlines()
    assert "tensorboard stopped at step 1" in line
