"""DataLoaders, streams and Hugging Face datasets through `engine.loader`."""

import random
from itertools import islice

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    get_worker_info,
)

import accel
from tests.engines.launching import on_each_rank


def start(**settings):
    return accel.prepare(nn.Linear(1, 1), precision="fp32", backend="cpu", **settings)


def draws():
    return torch.tensor([float(torch.rand(())), numpy.random.rand(), random.random()])


class Augmented(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, row):
        return torch.cat([torch.tensor([row]), draws()])


class Noisy(IterableDataset):
    def __iter__(self):
        return (torch.cat([torch.tensor([row]), draws()]) for row in range(7))


class LazySampler:
    """Draws as it goes, from Python's generator."""

    def __iter__(self):
        return (random.randrange(7) for _ in range(7))


def hugging_face(streaming):
    import datasets

    rows = datasets.Dataset.from_dict({"x": [[float(row)] for row in range(7)]})
    rows = rows.to_iterable_dataset(2).shuffle(seed=0, buffer_size=3) if streaming else rows
    return rows.with_format("torch")


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Padding(Dataset):
    """As a Hugging Face dataset with a transform, it reads a batch at once and pads over that."""

    def __len__(self):
        return 7

    def __getitem__(self, row):
        return self.__getitems__([row])[0]

    def __getitems__(self, rows):
        return [torch.tensor([row] * max(rows)) for row in rows]


class AugmentedAtOnce(Augmented):
    def __getitems__(self, rows):
        return [self[row] for row in rows]


SOURCES = {
    "subclass": lambda: Doubling(range(7), 3, shuffle=True, generator=torch.Generator().manual_seed(0)),
    "padding": lambda: DataLoader(Padding(), 3),
    "dataset": Augmented,
    "shuffled": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "in order": lambda: DataLoader(Augmented(), 3),
    "lazy sampler": lambda: DataLoader(Augmented(), 3, sampler=LazySampler()),
    "batch sampler": lambda: DataLoader(Augmented(), batch_sampler=[[6, 6, 1], [0], [2, 3]]),
    "whole batches": lambda: DataLoader(torch.arange(9.0).view(3, 3, 1), None),
    "mixing collate": lambda: DataLoader(
        Augmented(), 3, collate_fn=lambda rows: torch.stack(rows).flip(0) + draws()[0]
    ),
    "stream": Noisy,
    "stream in a loader": lambda: DataLoader(Noisy(), 3),
    "hugging face": lambda: hugging_face(streaming=False),
    "hugging face stream": lambda: hugging_face(streaming=True),
}
ON_RANKS = [name for name in SOURCES if "hugging" not in name]
REFUSALS = {
    "own order": "other samples",
    "time first": "4 rows of 3",
    "time first in a stream": "4 rows of 3",
}


def epochs(engine, loader, count):
    return [
        engine.gather(batch["x"] if isinstance(batch, dict) else batch).tolist()
        for _ in range(count)
        for batch in loader
    ]


def fresh(name, seed=0):
    engine = start(batch=3)
    engine.hw.manual_seed(seed)
    return engine, engine.loader(SOURCES[name]())


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize("name", SOURCES)
def test_a_resumed_run_continues_at_the_next_batch(name, stop, tmp_path):
    expected = epochs(*fresh(name), 3)
    engine, loader = fresh(name)
    list(islice((batch for _ in range(3) for batch in loader), stop))
    engine.save(tmp_path / "saved")
    engine, loader = fresh(name, seed=1)
    engine.load(tmp_path / "saved")
    assert epochs(engine, loader, 3 - stop // 3) == expected[stop:]


def test_the_order_is_a_plain_loops_with_an_evaluation_in_between():
    def order(wrap):
        torch.manual_seed(0)
        train, valid = wrap(DataLoader(range(7), 3, shuffle=True)), wrap(DataLoader(range(2)))
        return [batch.tolist() for _ in range(3) for loader in (train, valid) for batch in loader]

    assert order(start().loader) == order(lambda loader: loader)


@pytest.mark.parametrize("name", ["subclass", "padding"])
def test_the_batches_are_those_of_the_dataloader_itself(name):
    plain = SOURCES[name]()
    assert epochs(*fresh(name), 2) == [batch.tolist() for _ in range(2) for batch in plain]


def test_two_loaders_over_parts_of_one_dataset_keep_their_own_places(tmp_path):
    def loaders():
        engine, rows = start(), range(9)
        parts = (SubsetRandomSampler(range(6)), SubsetRandomSampler(range(6, 9)))
        return engine, *(engine.loader(DataLoader(rows, 2, sampler=part)) for part in parts)

    engine, train, valid = loaders()
    batches = iter(train)
    next(batches)
    list(valid)
    engine.save(tmp_path / "saved")
    engine, train, _ = loaders()
    engine.load(tmp_path / "saved")
    assert [batch.tolist() for batch in train] == [batch.tolist() for batch in batches]


class Worker(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, row):
        return get_worker_info().seed


@pytest.mark.parametrize(("persistent", "seeds"), [(False, 2), (True, 1)])
def test_workers_get_a_new_seed_in_each_epoch_unless_they_persist(persistent, seeds):
    loader = start().loader(DataLoader(Worker(), num_workers=1, persistent_workers=persistent))
    assert len({int(seed) for _ in range(2) for seed in loader}) == seeds


def test_texts_stay_with_their_rows_in_micro_batches():
    seen = []

    def loss_fn(model, batch):
        seen.append((batch[0].flatten().tolist(), *batch[1:]))
        return model(batch[0]).mean()

    (batch,) = DataLoader([(torch.tensor([float(row)]), "abc"[row]) for row in range(3)], 3)
    start(micro_batch=2).train_step([*batch, (224, 224)], loss_fn)
    assert seen == [([0, 1], ("a", "b"), (224, 224)), ([2], ("c",), (224, 224))]


@pytest.mark.parametrize("dataset", [Augmented, AugmentedAtOnce])
def test_draws_follow_the_row_and_epoch_whatever_the_workers_and_batch(dataset):
    def by_row(batch, workers=0, seed=0):
        loader = start(seed=seed).loader(DataLoader(dataset(), batch, shuffle=True, num_workers=workers))
        return [sorted(torch.cat(list(loader)).tolist()) for _ in range(2)]

    expected = by_row(3)
    assert by_row(2, workers=2) == expected != by_row(3, seed=1)
    assert len({draw for epoch in expected for row in epoch for draw in row[1:]}) == 2 * 7 * 3


def test_a_row_that_is_sampled_twice_is_augmented_twice():
    first, second, _ = next(iter(fresh("batch sampler")[1]))
    assert first[0] == second[0] and not torch.equal(first, second)


def test_a_workers_start_function_finds_the_scripts_dataset():
    def mark(worker):
        get_worker_info().dataset[0] = 9

    assert next(iter(start().loader(DataLoader([0], num_workers=1, worker_init_fn=mark)))).item() == 9


def test_an_evaluation_that_stopped_early_starts_again_after_a_resume(tmp_path):
    engine = start()
    loader = engine.loader(DataLoader(torch.arange(4.0)[:, None]))
    for rows in loader:
        engine.eval_step(rows, lambda model, rows: model(rows).mean())
        break
    engine.save(tmp_path / "saved")
    engine.load(tmp_path / "saved")
    assert len(list(loader)) == 4


def test_other_data_after_a_resume_is_pointed_out(tmp_path, caplog):
    engine, other = start(), start()
    next(iter(engine.loader(iter(range(6)), 2)))
    engine.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    assert next(iter(other.loader(iter(range(1, 6)), 2))).tolist() == [3, 4]
    assert "not the one that the checkpoint had read" in caplog.text


@pytest.mark.parametrize(
    ("loader", "options", "said"),
    [
        (DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0)), {}, "shuffle=True"),
        (DataLoader(range(4)), {"batch": 2}, "Set batch there"),
        (DataLoader(range(4)), {"num_workers": 2}, "Set num_workers there"),
        (3, {"batch": 2}, "a DataLoader, a stream, or a dataset"),
    ],
)
def test_what_contradicts_a_dataloader_is_refused(loader, options, said):
    with pytest.raises(accel.AccelError, match=said):
        start().loader(loader, **options)


class Reshaping(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.view(len(rows), -1))


def on_a_rank(name):
    if name in SOURCES:
        # Ranks that seeded differently still follow the first one's order.
        return epochs(*fresh(name, torch.distributed.get_rank()), 2)
    engine = start()
    if name == "uneven streams":
        rows = [torch.tensor([10.0 * engine.rank + row]) for row in range([5, 0, 2][engine.rank])]
        seen = []
        for batch in engine.loader(iter(rows), 2):
            engine.train_step(batch, lambda model, part: model(part).mean())
            seen.append(engine.gather(batch).flatten().tolist())
        return seen
    if name == "no rows":
        model = accel.prepare(Reshaping(1, 1), precision="fp32").model
        try:
            return [model(batch).shape for batch in engine.loader(DataLoader(torch.ones(2, 1), 2))]
        except accel.AccelError as error:
            return str(error)
    loader = {
        "time first in a stream": DataLoader(Noisy(), 3, collate_fn=lambda rows: torch.stack(rows, 1)),
        "own order": DataLoader(range(6), 3, sampler=[engine.rank, 4, 5]),
        "time first": DataLoader(torch.ones(6, 4), 3, collate_fn=lambda rows: torch.stack(rows, 1)),
    }[name]
    with pytest.raises(accel.AccelError) as refusal:
        list(engine.loader(loader))
    return str(refusal.value)


def on_three_ranks(name):
    cases = [(one,) for one in (*ON_RANKS, "uneven streams", "no rows", *REFUSALS)]
    return on_each_rank(on_a_rank, 3, cases, (name,))


@pytest.mark.parametrize("name", ON_RANKS)
def test_three_ranks_together_read_what_one_does(name):
    assert on_three_ranks(name) == [epochs(*fresh(name), 2)] * 3


def test_streams_that_end_unevenly_lose_no_row():
    assert on_three_ranks("uneven streams") == [[[0, 1, 20, 21], [2, 3], [4]]] * 3


def test_a_model_that_fails_on_an_empty_share_is_told_the_cause():
    first, second, third = on_three_ranks("no rows")
    assert first == second == [(1, 1)] and "drop_last" in third


@pytest.mark.parametrize(("name", "said"), REFUSALS.items())
def test_a_loader_that_cannot_be_divided_is_refused_on_every_rank(name, said):
    assert all(said in message for message in on_three_ranks(name))
