import json
import os
import resource
import signal
from pathlib import Path

import psutil
import pytest

from accel.checkpoint import writer
from accel.engines.base import Engine
from accel.launchers.cli import main
from accel.launchers.tasks import Task
from accel.testing import run_ranks
from tests.cli.support import checkpoints, contents, is_gone, losses, rows, spawn, wait_for

DECAYING = ["--schedule", "cosine", "--warmup", 3, "--dropout", 0.1]


def at_step(patch, step, action):
    """Do something just before a step. Its result, if any, replaces the step's loss function."""
    train_step = Engine.train_step

    def interfering(engine, batch, loss_fn, count):
        return train_step(engine, batch, (engine.steps + 1 in step and action()) or loss_fn, count=count)

    patch.setattr(Engine, "train_step", interfering)


def curve(run):
    return [(row["step"], row["loss"], row["lr"], row["grad_norm"]) for row in rows(run)]


@pytest.fixture
def whole(train):
    train("whole", *DECAYING)
    return curve("whole")


def test_resuming_in_the_second_epoch_is_bit_identical(train, command, monkeypatch):
    # 3,600 training tokens are about 225 rows, so step 8 of 40 rows lies inside the second epoch.
    train("whole", *DECAYING, "--batch", 40)
    train("run", *DECAYING, "--batch", 40, "--stop-at", 8, "--resume")
    assert "val_loss" in rows("run")[-1] and "test_loss" not in rows("run")[-1]
    monkeypatch.chdir("run")
    assert "Resumed from step 8" in command("train", "--resume", "--out", ".").out
    assert curve(".") == curve("../whole") and rows(".")[-1]["val_loss"] == rows("../whole")[-1]["val_loss"]
    assert "already at step 12" in command("train", "--resume", "--out", ".").out
    assert curve(".") == curve("../whole")


def test_a_run_remembers_its_config_files_but_not_its_layout(command, train, text):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}}
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    Path("ds.json").write_text(json.dumps({**sizes, "scheduler": scheduler, "gradient_clipping": 0.3}))
    Path("mine.json").write_text(json.dumps({"layers": 1, "hidden": 16, "seq_len": 16, "steps": 10}))
    start = ["train", "--data", text, "--config", "mine.json", "--deepspeed-config", "ds.json"]
    start += ["--engine", "fsdp", "--checkpoint-activations"]
    assert command(*start, "--out", "whole").code == command(*start, "--out", "run", "--stop-at", 4).code == 0
    os.remove("ds.json")
    os.remove("mine.json")
    assert command("train", "--resume", "--out", "run").err == ""
    assert [row["lr"] for row in rows("run")] == [row["lr"] for row in rows("whole")]
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-4)
    choices = json.loads(Path("run/plan.json").read_text())["choices"]
    assert [choices[name]["value"] for name in ("engine", "batch", "micro_batch")] == ["single", 6, 6]


def test_resuming_with_something_else_names_the_difference(command, train, text):
    train("run", "--stop-at", 4)
    Path("edited.txt").write_bytes(text.read_bytes().replace(b"the", b"teh"))
    before = contents("run")
    for flags, said in (
        (["--hidden", 32], "hidden was 16 and is now 32"),
        (["--heads", 4], "heads was 2 and is now 4"),
        (["--tokenizer", "chars"], "tokenizer was bytes"),
        (["--data", "edited.txt"], "is now edited.txt"),
        (["--split", 80, 20, 0], "split was"),
    ):
        result = command("train", "--resume", "--out", "run", *flags)
        assert result.code == 2 and said in result.err
    assert contents("run") == before
    assert "--lr was 0.01 and is now 0.02" in train("run", "--resume", "--lr", 0.02).err


def test_a_run_with_no_checkpoint_starts_again_loudly(train, whole, monkeypatch):
    with monkeypatch.context() as patch:
        at_step(patch, [5], lambda: signal.default_int_handler(signal.SIGINT, None))
        train("run", *DECAYING, code=130)
    earlier = Path("run/metrics.jsonl").read_text()
    assert "starts again from step 0" in train("run", "--resume").err
    assert curve("run") == whole and Path("run/metrics.earlier.jsonl").read_text() == earlier


def test_a_resume_removes_what_a_kill_left_beyond_keep(train):
    train("run", "--save-every", 4)
    train("run", "--resume", "--keep", 2)
    assert checkpoints("run") == ["step-00000008", "step-00000012"]


def test_more_steps_change_only_a_decaying_curve(train):
    for schedule in ("constant", "cosine"):
        train(schedule, "--schedule", schedule, "--steps", 1)
        assert ("curve changes" in train(schedule, "--resume", "--steps", 2).err) == (schedule == "cosine")


def test_a_newer_run_format_is_refused(train):
    train("run", "--stop-at", 1)
    Path("run/run.json").write_text('{"format": 2, "settings": {}}')
    assert "Upgrade accel" in train("run", "--resume", code=2).err


def flip_a_byte(folder):
    file = next(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        lambda folder: next(folder.glob("*.safetensors")).unlink(),
        lambda folder: os.truncate(folder / "manifest.json", 100),
        lambda folder: (folder / "manifest.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_is_skipped_loudly(command, train, whole, damage):
    train("run", *DECAYING, "--save-every", 4, "--stop-at", 8)
    damage(Path("run/checkpoints/step-00000008"))
    sampled = command("generate", "--from", "run", "--prompt", "a", "--max-tokens", 1)
    assert sampled.code == 0 and "damaged" in sampled.err
    result = train("run", "--resume")
    assert "step-00000008" in result.err and "damaged" in result.err and "Resumed from step 4" in result.out
    assert curve("run") == whole
    assert checkpoints("run") == ["damaged-step-00000008", "step-00000004", "step-00000008", "step-00000012"]


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone(train):
    train("run", "--stop-at", 4)
    flip_a_byte(Path("run/checkpoints/step-00000004"))
    before = contents("run")
    assert "Every checkpoint" in train("run", "--resume", code=2).err
    assert contents("run") == before


def test_a_full_disk_leaves_the_last_checkpoint_good(train, whole, monkeypatch):
    # The system itself refuses the write partway, as a full disk does.
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        at_step(patch, [8], lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, unlimited[1])))
        try:
            said = train("run", *DECAYING, "--save-every", 4, "--keep", 1, code=2).err
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert "File too large" in said and "Earlier checkpoints are untouched" in said
    assert checkpoints("run") == ["step-00000004"]
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"step": 8, "lo')
    train("run", "--resume")
    assert curve("run") == whole


def test_a_failed_evaluation_loses_neither_the_run_nor_its_last_line(train, whole, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Task, "evaluate", lambda *args: 1 / 0)
        train("run", *DECAYING)
    assert "Resumed from step 12" in train("run", "--resume").out
    assert curve("run") == whole and rows("run")[-1]["val_loss"] == rows("whole")[-1]["val_loss"]


@pytest.mark.parametrize("steps", [7, 100])
def test_a_loss_that_stays_nan_stops_the_run_unsaved(train, monkeypatch, accelerator, steps):
    at_step(monkeypatch, range(5, 101), lambda: lambda model, batch: model(**batch)["loss"] * float("nan"))
    assert "NaN" in train("run", "--steps", steps, "--save-every", 2, "--precision", "fp32", code=2).err
    assert checkpoints("run") == ["step-00000002", "step-00000004"]
    assert losses("run")[4:] == [None] * min(10, steps - 4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_saves_it(train, whole, monkeypatch, number):
    before = signal.getsignal(number)
    at_step(monkeypatch, [5], lambda: signal.raise_signal(number))
    assert "accel train --resume --out run" in train("run", *DECAYING).out
    assert checkpoints("run") == ["step-00000005"] and signal.getsignal(number) == before
    train("run", "--resume")
    assert curve("run") == whole


def test_a_second_run_cannot_enter_a_live_runs_folder(train, recipe, whole, monkeypatch):
    codes = []
    at_step(monkeypatch, [1, 7], lambda: codes.append(main([*recipe, "--out", "run", "--resume"])))
    assert train("run", *DECAYING, "--save-every", 3).err.count("A live run is writing") == 2
    assert codes == [2, 2] and curve("run") == whole


def train_until_the_last_rank_is_signalled(words):
    if os.environ["RANK"] == "1":
        at_step(pytest.MonkeyPatch(), [5], lambda: signal.raise_signal(signal.SIGTERM))
    return main(words)


def test_sigterm_on_one_rank_stops_all_and_another_layout_goes_on(train, recipe):
    train("whole", "--precision", "fp32")
    words = [*recipe, "--out", "run", "--precision", "fp32", "--engine", "fsdp"]
    assert run_ranks(train_until_the_last_rank_is_signalled, 2, words, join=False) == [0, 0]
    assert checkpoints("run") == ["step-00000005"] and len(rows("run")) == 5
    assert run_ranks(main, 3, ["train", "--resume", "--out", "run"], join=False) == [0, 0, 0]
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-4)


def train_until_killed_in_a_save(words):
    patch = pytest.MonkeyPatch()
    at_step(
        patch, [8], lambda: patch.setattr(writer, "commit", lambda *args: signal.raise_signal(signal.SIGKILL))
    )
    main(words)


def test_a_kill_halfway_through_a_save_leaves_the_previous_checkpoint(train, recipe, whole):
    words = [*recipe, *map(str, DECAYING), "--out", "run", "--save-every", "4", "--keep", "1"]
    with pytest.raises(Exception, match="exit code -9"):
        run_ranks(train_until_killed_in_a_save, 1, words, join=False)
    assert [name[:14] for name in checkpoints("run")] == [".step-00000008", "step-00000004"]
    assert train("run", "--resume").err == ""
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-5)
    assert checkpoints("run") == ["step-00000012"]


def test_a_job_restarts_after_a_kill_and_saves_when_its_launcher_is_signalled(train, recipe):
    def newest_step():
        assert launcher.poll() is None, launcher.communicate()
        return max((int(path.name[5:]) for path in Path("run").glob("checkpoints/step-*")), default=0)

    endless = ["--steps", 100_000, "--save-every", 3, "--precision", "fp32"]
    launcher = spawn(*recipe, *endless, "--nproc", 2, "--max-restarts", 1, "--out", "run")
    try:
        wait_for(newest_step)
        ranks = psutil.Process(launcher.pid).children()
        assert len(ranks) == 2
        ranks[1].kill()
        wait_for(lambda: all(is_gone(rank.pid) for rank in ranks))
        reached = newest_step()
        wait_for(lambda: newest_step() > reached)
        launcher.terminate()
        out, err = launcher.communicate(timeout=120)
    finally:
        launcher.kill()
    assert launcher.returncode == 0 and "was ended by signal 9" in err and "Traceback" not in err
    assert f"Resumed from step {reached}" in out
    steps = len(rows("run"))
    assert checkpoints("run")[-1] == f"step-{steps:08d}"
    train("whole", *endless, "--stop-at", steps)
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-4)
