import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel.errors import AccelError, DataError
from accel.launchers.tasks import build_task
from accel.launchers.tasks.randomness import shuffled
from accel.models.builder import model_builder
from accel.plan.settings import Settings
from tests.data.helpers import load

TASKS = ("lm", "mlm", "pretrain", "classify", "regress", "multitask")
TEXT = "".join(f"Line {n} is here." for n in range(200))


@pytest.fixture
def make(write):
    text = write("a.txt", TEXT)
    classes = write(
        "b.csv", "text,label\n" + "".join(f"{'ab'[n % 4 == 0] * 3} {n},{n % 4 == 0}\n" for n in range(50))
    )
    scores = write("c.csv", "text,label\n" + "".join(f"{'x' * (1 + n % 5)},{n % 5 / 2}\n" for n in range(40)))
    files = {"classify": [classes], "regress": [scores], "multitask": [text, classes, scores]}

    def make(name, seq_len=40, seed=0, split=(70, 20, 10)):
        data = load(
            *files.get(name, [text]), task=name, model="gpt2" if name == "lm" else "bert", split=split
        )
        return build_task(data, seq_len, seed)

    return make


@pytest.fixture
def counting(write):
    """An lm task on the tokens 0, 1, 2, ..., so that an id is its own place."""
    data = load(write("a.bin", np.arange(1000, dtype="<u2").tobytes()), split=(80, 20, 0))
    return build_task(data, 16, 0)


def without_padding(batch):
    rows = []
    for row in range(len(batch["input_ids"])):
        length = int(batch["attention_mask"][row].sum()) if "attention_mask" in batch else None
        values = {name: tensor[row].nan_to_num(-1) for name, tensor in batch.items() if name != "weights"}
        rows.append(
            {name: (value[:length] if value.ndim else value).tolist() for name, value in values.items()}
        )
    return rows


def unmasked(batch):
    return torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3000), st.integers(0, 10**6), st.integers(0, 2**70))
def test_every_epoch_is_a_permutation(size, epoch, seed):
    assert sorted(shuffled(np.arange(size) + epoch * size, size, seed)) == list(range(size))


def test_the_shuffle_is_even():
    firsts = shuffled(np.arange(20_000) * 10, 10, seed=0)
    assert np.abs(np.bincount(firsts) - 2000).max() < 200
    order = shuffled(np.arange(10_000), 10_000, seed=0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05


@pytest.mark.parametrize("name", TASKS)
def test_a_resume_in_the_second_epoch_sees_the_same_rows_at_any_batch_size(make, name):
    task = make(name)
    position = task.epoch_rows * 3 // 2
    uninterrupted = [
        row for start in range(0, position + 14, 7) for row in without_padding(task.train_batch(start, 7))
    ]
    assert without_padding(make(name).train_batch(position, 12)) == uninterrupted[position : position + 12]
    assert (
        without_padding(make(name, seed=1).train_batch(position, 12))
        != uninterrupted[position : position + 12]
    )


def test_lm_epochs_tile_the_training_part_from_new_offsets(counting):
    offsets = set()
    for epoch in range(60):
        batch = counting.train_batch(epoch * counting.epoch_rows, counting.epoch_rows)
        assert torch.equal(batch["labels"], batch["input_ids"] + 1)
        seen = batch["labels"].flatten().sort().values
        assert (seen.diff() == 1).all() and len(seen) > 800 - 32 and seen[-1] < 800
        offsets.add(int(seen[0]) % 16)
    assert len(offsets) >= 14


def test_lm_validation_counts_each_token_once(counting):
    batches = list(counting.eval_batches("valid", 5))
    labels = torch.cat([batch["labels"].flatten() for batch in batches])
    assert labels[labels != -100].tolist() == list(range(801, 1000))
    assert sum(map(counting.count, batches)) == 199
    assert list(counting.eval_batches("test", 5)) == []


def test_masking_follows_berts_recipe(make):
    task = make("mlm", seq_len=42)
    batch, special = task.train_batch(0, 2000), task.data.tokenizer.special
    chosen = batch["labels"] != -100
    assert chosen.sum(1).tolist() == [6] * 2000
    assert (batch["input_ids"][:, 0] == special["cls"]).all() and (
        batch["input_ids"][:, -1] == special["sep"]
    ).all()
    given, true = batch["input_ids"][chosen], batch["labels"][chosen]
    assert (given == special["mask"]).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (given == true).float().mean() == pytest.approx(0.1, abs=0.015)
    assert batch["masked_positions"][:, :6].flatten().tolist() == chosen.nonzero()[:, 1].tolist()
    assert (batch["masked_positions"][:, 6:] == -1).all()
    assert all(task.data.tokenizer.decode(row.tolist()) in TEXT for row in unmasked(batch)[:50])


def test_mlm_validation_holds_the_whole_part(make):
    task = make("mlm", split=(70, 30, 0))
    rows = [row.tolist() for batch in task.eval_batches("valid", 3) for row in unmasked(batch)]
    assert "".join(map(task.data.tokenizer.decode, rows)) == TEXT[len(TEXT) * 7 // 10 :]


def test_sentence_pairs(make):
    task = make("pretrain", seq_len=80)
    batch, tokenizer = task.train_batch(0, 400), task.data.tokenizer
    assert batch["next_sentence"].float().mean() == pytest.approx(0.5, abs=0.08)
    for ids, types, swapped in zip(
        unmasked(batch), batch["token_type_ids"], batch["next_sentence"], strict=True
    ):
        first, second = ids[types == 0].tolist(), ids[types == 1].tolist()
        assert [first[0], first[-1], second[-1]] == [
            tokenizer.special[role] for role in ("cls", "sep", "sep")
        ]
        first, second = tokenizer.decode(first), tokenizer.decode(second)
        assert first.endswith(".") and first in TEXT and second
        if not swapped:
            assert first + second in TEXT
        elif len(first) > 20 and len(second) > 20:
            assert first + second not in TEXT


def test_labelled_rows_are_framed_cut_and_padded(write):
    path = write("a.csv", "text,label\nab,no\nabcdefghijk,yes\n" * 2)
    for model, rows in {
        "bert": [[257, 97, 98, 258, 256], [257, 97, 98, 99, 258]],
        "gpt2": [[97, 98, 0, 0, 0], [97, 98, 99, 100, 101]],
    }.items():
        task = build_task(load(path, task="classify", model=model, split=(1, 1, 0)), 5, 0)
        (batch,) = task.eval_batches("valid", 8)
        assert batch["input_ids"].tolist() == rows
        assert batch["attention_mask"].sum(1).tolist() == [4 if model == "bert" else 2, 5]
        assert batch["labels"].tolist() == [0, 1]
        assert task.notes == ["2 of 4 labelled rows are cut to --seq-len 5."]


def test_multitask_weights_make_each_term_a_mean(make):
    batch = make("multitask").train_batch(5, 7)
    items = [
        (batch["labels"] != -100).sum(1),
        batch["next_sentence"] != -100,
        batch["class_labels"] != -100,
        ~batch["scores"].isnan(),
    ]
    assert [int(term.sum()) for term in items[1:]] == [2, 2, 3]
    assert (batch["weights"] * torch.stack(items, 1)).mean(0).tolist() == pytest.approx([1] * 4)
    assert make("multitask").train_batch(1, 1)["weights"].tolist() == [[0, 0, 1, 0]]


def test_what_cannot_make_a_row_is_refused(make, write):
    with pytest.raises(DataError, match=r"too short.*one row takes 5,001"):
        make("lm", seq_len=5000)
    with pytest.raises(AccelError, match="Use 5 or more"):
        make("pretrain", seq_len=4)
    with pytest.raises(DataError, match="one table"):
        load(write("a.txt", TEXT), task="multitask")


def engine_for(task):
    data = task.data
    model = "gpt2" if data.task == "lm" else "bert"
    sizes = Settings(model=model, task=data.task, layers=1, hidden=16, heads=2, seq_len=task.seq_len)
    builder = model_builder(sizes, vocab_size=data.tokenizer.vocab_size, labels=data.labels)
    return accel.prepare(builder, lr=1e-2, backend="cpu", precision="fp32")


@pytest.mark.parametrize("name", TASKS)
def test_training_lowers_a_validation_loss_that_ignores_the_batch_size(make, name):
    task = make(name)
    engine = engine_for(task)
    before = task.evaluate(engine, "valid", 64)
    for step in range(25):
        engine.train_step(engine.shard(task.train_batch(step * 9, 9)), task.loss_fn, count=task.count)
    after = task.evaluate(engine, "valid", 64)
    assert after["loss"] < 0.8 * before["loss"]
    assert task.evaluate(engine, "valid", 3) == pytest.approx(after, rel=1e-4, abs=1e-6)
    if name in ("classify", "multitask"):
        assert after["majority"] == 0.7
    if name in ("regress", "multitask"):
        assert after["baseline_mae"] == pytest.approx(np.abs(np.arange(28, 36) % 5 / 2 - 1).mean())


def test_perplexity_is_that_of_the_models_logits(counting):
    engine, losses = engine_for(counting), []
    for start in range(800, 999, 16):
        ids = torch.arange(start, min(start + 17, 1000))
        logits = engine.model(ids[None, :-1])[0]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()
    assert counting.evaluate(engine, "valid", 4)["perplexity"] == pytest.approx(
        math.exp(np.mean(losses)), rel=1e-4
    )
    assert counting.evaluate(engine, "test", 4) == {}
