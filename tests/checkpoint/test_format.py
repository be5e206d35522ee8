"""The checkpoint on disk: what it holds, and what happens when it is damaged or cannot be written."""

import errno
import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import accel
from accel.checkpoint import Checkpoint, writer
from accel.checkpoint.region import Region, even_share
from accel.errors import CheckpointError, DamagedCheckpointError
from tests.engines.reference import RECIPE, Net, train


@pytest.fixture
def saved(tmp_path):
    engine = accel.prepare(Net, **RECIPE)
    train(engine, 2)
    engine.save(tmp_path / "checkpoint", extra={"note": "two steps"})
    return engine, tmp_path / "checkpoint"


def tensor_file(folder):
    return next(folder.glob("*.safetensors"))


def test_it_is_plain_safetensors_under_the_models_names(saved):
    engine, folder = saved
    tensors = load_file(tensor_file(folder))
    assert torch.equal(tensors["tokens.weight"], engine.state_dict()["head.weight"])
    assert tensors["tokens.weight::exp_avg"].shape == tensors["tokens.weight"].shape
    assert "frozen.weight" in tensors and "frozen.weight::exp_avg" not in tensors
    assert json.loads((folder / "manifest.json").read_text())["version"] == 1
    assert engine.load(folder) == {"note": "two steps"}


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit_manifest(folder, old, new):
    path = folder / "manifest.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = {
    "flipped bit": lambda folder: flip_last_byte(tensor_file(folder)),
    "cut short": lambda folder: os.truncate(tensor_file(folder), 100),
    "missing file": lambda folder: tensor_file(folder).unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "cut manifest": lambda folder: os.truncate(folder / "manifest.json", 50),
    "edited manifest": lambda folder: edit_manifest(folder, '"step": 2', '"step": 3'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_before_anything_changes(saved, damage):
    engine, folder = saved
    train(engine, 4)
    before = engine.state_dict()
    DAMAGE[damage](folder)
    with pytest.raises(DamagedCheckpointError):
        engine.load(folder)
    torch.testing.assert_close(engine.state_dict(), before, atol=0, rtol=0)
    assert engine.steps == 4


def test_a_newer_format_is_not_taken_for_damage(saved):
    edit_manifest(saved[1], '"version": 1', '"version": 2')
    with pytest.raises(CheckpointError, match="Upgrade accel") as refusal:
        Checkpoint(saved[1])
    assert not isinstance(refusal.value, DamagedCheckpointError)


def test_another_model_or_optimizer_is_named(saved):
    other = Net()
    other.unused = nn.Linear(4, 1)
    with pytest.raises(CheckpointError, match=r"unused.weight is \[1, 3\], and the model's is \[1, 4\]"):
        accel.prepare(other).load(saved[1])
    with pytest.raises(CheckpointError, match="adamw, and this run uses lamb"):
        accel.prepare(Net, optimizer="lamb").load(saved[1])


@pytest.mark.parametrize("failing_sync", range(6))
def test_a_failed_save_over_a_checkpoint_leaves_a_whole_one(saved, monkeypatch, failing_sync):
    engine, folder = saved
    weights = {2: engine.state_dict()}
    train(engine, 3)
    weights[3] = engine.state_dict()
    calls = iter(range(100))

    def fsync(descriptor):
        if next(calls) == failing_sync:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CheckpointError, match="No space left"):
        engine.save(folder)
    engine.load(folder)
    torch.testing.assert_close(engine.state_dict(), weights[engine.steps], atol=0, rtol=0)
    assert [entry.name for entry in folder.parent.iterdir()] == ["checkpoint"]


def test_saving_again_replaces_the_checkpoint(saved):
    engine, folder = saved
    train(engine, 3)
    engine.save(folder)
    assert Checkpoint(folder).step == 3 and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_of_other_files_is_left_alone(saved, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("{}")
    with pytest.raises(CheckpointError, match="left alone"):
        saved[0].save(tmp_path / "mine")
    assert (tmp_path / "mine" / name).read_text() == "{}"


@pytest.mark.parametrize("factory", [torch.optim.Adafactor, torch.optim.NAdam, torch.optim.RMSprop])
def test_a_users_optimizer_resumes_exactly(factory, tmp_path):
    first, second = (accel.prepare(Net, optimizer=factory, backend="cpu") for _ in range(2))
    train(first, 3)
    first.save(tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    assert train(first, 6) == train(second, 6)


def test_loss_scale_and_skipped_steps_are_kept(tmp_path):
    first, second = (
        accel.prepare(Net, precision="fp16", initial_loss_scale=2**20, warmup=9) for _ in range(2)
    )
    train(first, 8)
    first.save(tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    assert train(first, 10) == train(second, 10)
    assert second.last_step.lr == first.last_step.lr < 1e-3
    assert second.last_step.loss_scale == first.last_step.loss_scale < 2**20


def regions(rows, columns, bands, parts):
    for band in range(bands):
        left, right = even_share(columns, bands, band)
        for part in range(parts):
            yield Region(
                *even_share(rows * (right - left), parts, part), (left, right) if bands > 1 else None
            )


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 7)] * 2), *[st.tuples(st.integers(1, 3), st.integers(1, 4))] * 2)
def test_any_sharding_reads_any_other(tmp_path_factory, shape, written, read):
    whole = torch.arange(float(shape[0] * shape[1])).view(shape)
    folder = tmp_path_factory.mktemp("regions") / "checkpoint"
    draft, listings = writer.begin(folder), []
    for rank, region in enumerate(regions(*shape, *written)):
        parts = writer.PartWriter(folder, draft, rank)
        parts.add("w", shape, region, region.cut(whole))
        listings.append(parts.finish())
    writer.commit(folder, draft, listings, {"step": 0, "settings": {}, "extra": {}, "weights": {"w": "w"}})
    checkpoint = Checkpoint(folder)
    assert torch.equal(checkpoint.weight("w"), whole)
    for region in regions(*shape, *read):
        assert torch.equal(checkpoint.read("w", region), region.cut(whole))
