"""Which checkpoints a run keeps, and how it gets back to them."""

import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from accel.checkpoint import Checkpoint, writer
from accel.engines.saving import background
from accel.launchers import sources
from accel.launchers.cli import main
from accel.launchers.tasks import Task
from accel.launchers.training import steps
from accel.launchers.training.folder import RunFolder
from accel.launchers.training.health import Health
from accel.testing import run_ranks
from tests.cli.support import checkpoints, losses, rows
from tests.cli.test_faults import at_step

SAMPLE = ["--prompt", "a", "--max-tokens", 20, "--temperature", 1]


def kept(run):
    return [int(name[5:]) for name in checkpoints(run) if name.startswith("step-")]


def test_a_diverging_run_is_called_out_and_keeps_its_best(train, command):
    said = train(
        "run",
        "--lr",
        100,
        "--warmup",
        1000,
        "--steps",
        60,
        "--eval-every",
        5,
        "--save-every",
        20,
        "--keep",
        1,
    )
    validation = {row["step"]: row["val_loss"] for row in rows("run") if "val_loss" in row}
    best = min(validation, key=validation.get)
    assert best % 20 and validation[60] > 2 * validation[best]
    assert "validation loss has risen" in said.err and f"Step {best} has the best" in said.out
    assert best in kept("run") and len(kept("run")) <= 3
    train("run", "--resume", "--steps", 62)
    newest, *chosen = (
        command("generate", "--from", *source, *SAMPLE).out
        for source in (
            ["run"],
            ["run", "--checkpoint", "best"],
            ["run", "--checkpoint", best],
            [f"run/checkpoints/step-{best:08d}"],
        )
    )
    assert chosen == [chosen[0]] * 3 and newest != chosen[0]
    assert f"newest, best, {best}" in command("export", "--from", "run", "--checkpoint", 1, "--out", "x").err


@pytest.mark.parametrize(
    ("curve", "warned"),
    [([5.5, 300, 900, 700, 800, 600], 1), (np.random.default_rng(0).exponential(0.5, 2000).tolist(), 0)],
    ids=["rising from the start", "only noisy"],
)
def test_the_training_loss_alone_shows_divergence(curve, warned):
    health = Health()
    said = [
        line for step, loss in enumerate(curve, 1) for line in health.observe({"step": step, "loss": loss})
    ]
    assert len(said) == warned and (health.sound == 0) == bool(warned)


@pytest.mark.parametrize("last", [5, 30])
def test_ruined_weights_never_replace_the_last_good_ones(train, command, last):
    flags = ["--save-every", 1, "--keep", 1, "--split", 1, 0, 0, "--resume"]
    train("run", *flags, "--steps", 4)
    assert kept("run") == [4]
    said = train("run", *flags, "--lr", 1e30, "--steps", last, code=2).err
    assert said.endswith("accel train --resume --from run/checkpoints/step-00000004\n")
    assert command("train", "--resume", "--from", "run/checkpoints/step-00000004", "--lr", 0.01).code == 0
    assert kept("run") == [last] and None not in losses("run")


def test_a_run_goes_back_to_a_chosen_step_and_loses_nothing(train, command, monkeypatch):
    train("run", "--save-every", 4, "--dropout", 0.1)
    whole, back = losses("run"), ["--resume", "--from", "run/checkpoints/step-00000004"]
    assert "Resumed from step 4" in train("run", *back, "--stop-at", 6).out
    assert losses("run") == whole[:6] and kept("run") == [4, 6]
    assert losses("run/checkpoints/abandoned-1") == whole
    assert command("generate", "--from", "run/checkpoints/abandoned-1/step-00000012", *SAMPLE).code == 0
    with monkeypatch.context() as patch:
        patch.setenv("ACCEL_ATTEMPT", "1")
        assert "Resumed from step 6" in train("run", *back).out
    assert losses("run") == whole and "from_" not in RunFolder("run").stored_settings()
    assert "are: 6, 8, 12" in train("run", *back, code=2).err


def test_a_config_file_decides_as_flags_do_whether_a_run_goes_back(train, command, recipe):
    train("run", "--save-every", 4)
    Path("new.yaml").write_text("out: new")
    start = ["--resume", "--from", "run/checkpoints/step-00000004", "--stop-at", 6]
    assert command(*recipe, *start, "--config", "new.yaml").code == 0
    assert kept("run") == [4, 8, 12] and len(rows("new")) == 6
    Path("back.yaml").write_text("resume: true\nfrom: run/checkpoints/step-00000008")
    assert "Resumed from step 8" in command("train", "--config", "back.yaml", "--steps", 16).out
    assert "Resumed from step 16" in command("train", "--resume", "--out", "run", "--steps", 17).out


@pytest.mark.parametrize(("flags", "reached"), [(["--steps", 100], 10), (["--steps", 3], 3)])
def test_a_run_that_skips_every_step_fails(train, flags, reached):
    assert "--loss-scale" in train("run", "--precision", "fp16", "--loss-scale", 1e9, *flags, code=2).err
    assert len(rows("run")) == reached


def test_a_dynamic_loss_scale_may_fall_for_long(train):
    train("run", "--precision", "fp16", "--initial-loss-scale", 2**32, "--steps", 22)
    assert rows("run")[11]["skipped"] and "skipped" not in rows("run")[-1]


def test_without_save_every_a_run_saves_by_the_clock(train):
    train("run", "--save-minutes", 1e-9)
    train("counted", "--save-minutes", 1e-9, "--save-every", 6)
    assert (kept("run"), kept("counted")) == ([10, 11, 12], [6, 12])


def test_evaluation_is_bounded_shows_progress_and_stops_at_a_signal(train, monkeypatch):
    flags, seen = ["--split", 1, 1, 0, "--eval-every", 4, "--eval-rows", 32], []
    monkeypatch.setattr("accel.launchers.training.monitor._SECONDS_BETWEEN_LINES", 0)
    assert "evaluating: 30/32 validation rows" in train("whole", *flags).out
    loss_fn = Task.loss_fn

    def signalling(task, model, batch):
        if not model.training:
            seen.append(len(batch["input_ids"]))
            signal.raise_signal(signal.SIGTERM)
        return loss_fn(task, model, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Task, "loss_fn", signalling)
        train("run", *flags)
    assert sum(seen) < 10 and kept("run") == [4] and rows("run")[-1]["evaluation_stopped"]
    train("run", "--resume")
    assert [row.get("val_loss") for row in rows("run")] == [row.get("val_loss") for row in rows("whole")]


def test_a_run_outlives_the_reader_of_its_output(recipe, train, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert main([*recipe, "--out", "run"]) == 0
    assert kept("run") == [12]


@pytest.mark.parametrize("folder", ["w [v2]", os.fsdecode(b"caf\xe9")], ids=["brackets", "not UTF-8"])
def test_a_run_among_its_data_resumes_from_anywhere(command, train, text, tmp_path, monkeypatch, folder):
    Path(folder, "d/run").mkdir(parents=True)
    monkeypatch.chdir(folder)
    Path("d/run/train.log").write_text("a log")
    shutil.copy(text, "d")
    train("d/run", "--data", "d/*", "d/**/*.*", "--stop-at", 2)
    monkeypatch.chdir(tmp_path)
    said = command("train", "--resume", "--out", f"{folder}/d/run")
    assert "Resumed from step 2" in said.out and "and 1 more" in said.out, said.err
    assert command("export", "--from", f"{folder}/d/run", "--out", f"{folder}/model").code == 0
    assert command("generate", "--from", f"{folder}/model", *SAMPLE).code == 0


def test_a_command_may_be_repeated_once_the_shell_finds_the_run_among_the_data(train, text):
    Path("d").mkdir()
    shutil.copy(text, "d")
    for stop in (2, 4):
        train("d/run", "--resume", "--stop-at", stop, "--data", *Path("d").iterdir())
    assert len(rows("d/run")) == 4


def test_a_run_of_the_first_release_resumes_on_the_split_that_it_had(command, recipe, train):
    for name in ("train", "val"):
        (np.random.default_rng(len(name)).integers(0, 65, 500).astype("<u2")).tofile(f"{name}.bin")
    start = [*recipe[: recipe.index("--data")], "--data", "*.bin", "--steps", 4, "--no-file-splits"]
    for out, flags in (("whole", []), ("run", ["--stop-at", 2])):
        assert command(*start, "--out", out, *flags).code == 0
    Path("meta.pkl").touch()
    folder = RunFolder("run")
    folder.describe(
        {name: value for name, value in folder.stored_settings().items() if name != "file_splits"}
    )
    assert "val.bin is joined with the rest" in command("train", "--resume", "--out", "run").out
    assert losses("run") == losses("whole")


def test_generate_reads_a_live_run(train, command, monkeypatch):
    flags = ["--resume", "--keep", 1, "--split", 1, 0, 0]
    train("run", *flags, "--stop-at", 2)
    held = sources._open_and_hold

    def overtaken(path):
        monkeypatch.setattr(sources, "_open_and_hold", held)
        train("run", *flags, "--stop-at", 4)
        return held(path)

    monkeypatch.setattr(sources, "_open_and_hold", overtaken)
    source = sources.open_model("run")
    train("run", *flags, "--stop-at", 6)
    assert kept("run") == [4, 6] and source.builder().config.layers == 1
    del source
    train("run", *flags)
    assert kept("run") == [12]


def test_what_would_end_in_a_traceback_is_refused(train, monkeypatch):
    assert "--tile-linear must be below" in train("run", "--tile-linear", 10**9, code=2).err
    monkeypatch.setenv("CXX", "nonesuch")
    assert "there is no nonesuch" in train("run", "--compile", code=2).err


@pytest.fixture
def slow_disk(monkeypatch):
    """Every save goes to the background, where no file is written until the event is set."""
    ready, write_file = threading.Event(), writer._write_file
    monkeypatch.setattr(background, "SMALL_BYTES", 0)
    monkeypatch.setattr(writer, "_write_file", lambda *args: ready.wait(60) and write_file(*args))
    return ready


def test_training_goes_on_while_a_checkpoint_is_written(train, slow_disk, monkeypatch):
    during = []
    at_step(monkeypatch, [8], lambda: during.append(kept("run")) or slow_disk.set())
    train("run", "--save-every", 4)
    train("short", "--stop-at", 4)
    ours, theirs = (Checkpoint(f"{run}/checkpoints/step-00000004") for run in ("run", "short"))
    ours.verify()
    assert during == [[]] and kept("run") == [4, 8, 12]
    assert all(ours.read(key).equal(theirs.read(key)) for key in theirs.contents["tensors"])


def test_an_old_checkpoint_stays_until_the_new_ones_name_is_on_the_disk(train, monkeypatch):
    renamed, synced, during, sync_folder = threading.Event(), threading.Event(), [], writer._sync_folder

    def slow_sync(path):
        if path.name == "checkpoints" and kept("run")[-1] == 8:
            renamed.set()
            synced.wait(60)
        sync_folder(path)

    monkeypatch.setattr(background, "SMALL_BYTES", 0)
    monkeypatch.setattr(writer, "_sync_folder", slow_sync)
    at_step(monkeypatch, [9], lambda: not renamed.wait(60))
    at_step(monkeypatch, [11], lambda: during.append(kept("run")) or synced.set())
    train("run", "--save-every", 4, "--keep", 1, "--split", 1, 0, 0)
    assert during == [[4, 8]] and kept("run") == [12]


def test_a_failed_run_finishes_its_save(train, slow_disk, monkeypatch):
    at_step(monkeypatch, [6], lambda: threading.Timer(0.1, slow_disk.set).start() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("run", "--save-every", 4)
    assert checkpoints("run") == ["step-00000004"]


def on_two_ranks(words):
    patch, save_file = pytest.MonkeyPatch(), writer.save_file
    patch.setattr("accel.launchers.training.session.plot_losses", lambda *args: None)
    patch.setattr(background, "SMALL_BYTES", 0)
    patch.setattr(steps, "_WHOLE_PARTS", 1)

    def filling(tensors, file):
        if os.environ["RANK"] == "1" and "full/checkpoints/.step-00000008" in str(file):
            raise OSError(28, "No space left on device")
        save_file(tensors, file)

    patch.setattr(writer, "save_file", filling)
    return [main([*words, "--out", out]) for out in ("run", "full")]


def test_ranks_save_in_the_background_and_make_a_large_batch_in_parts(train, recipe):
    flags = [
        "--model",
        "bert",
        "--task",
        "pretrain",
        "--micro-batch",
        "2",
        "--save-every",
        "4",
        "--keep",
        "1",
    ]
    train("whole", *flags)
    assert run_ranks(on_two_ranks, 2, [*recipe, *flags, "--engine", "fsdp"], join=False) == [[0, 2]] * 2
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-4)
    assert checkpoints("full") == ["step-00000004"]
    train("full", "--resume")
    assert losses("full") == pytest.approx(losses("whole"), rel=1e-4)


def test_a_huge_batch_is_never_made_whole(train, monkeypatch):
    made = []

    def interrupting(task, model, batch):
        made.append(len(batch["input_ids"]))
        raise KeyboardInterrupt

    monkeypatch.setattr(Task, "loss_fn", interrupting)
    train("run", "--batch", 10**12, "--micro-batch", 1, code=130)
    assert made == [1]
