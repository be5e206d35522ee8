"""`accel.prepare` on one process: defaults, factories, loaders, builders and refusals."""

import copy

import pytest
import torch
from torch import nn

import accel
from accel.parallel import scratch_files
from tests.engines.reference import RECIPE, Net, batch_at, count_tokens, plain_loop, seeded, token_loss, train


def test_the_default_is_the_plain_optimizer():
    model = seeded()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)
    for step in range(3):
        token_loss(model, batch_at(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    engine = accel.prepare(Net, backend="cpu", precision="fp32")
    train(engine, 3)
    torch.testing.assert_close(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize("kernel", ["multi-tensor", "torch-fused", "deepspeed-cpu"])
def test_every_kernel_gives_the_same_curve_and_continues_anothers_checkpoint(kernel, tmp_path):
    expected, _ = plain_loop(seeded(), 8)
    first = accel.prepare(Net, backend="cpu", optimizer_kernel=kernel, **RECIPE)
    losses, _ = train(first, 3)
    first.save(tmp_path / "a")
    second = accel.prepare(Net, backend="cpu", **RECIPE)
    second.load(tmp_path / "a")
    losses += train(second, 5)[0]
    second.save(tmp_path / "b")
    first.load(tmp_path / "b")
    assert losses + train(first, 8)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("settings", "rate"), [({}, 0.5), ({"lr": 0.25}, 0.25), ({"warmup": 4}, 0.125)])
def test_a_factorys_rate_stands_unless_one_is_given(settings, rate):
    model = nn.Linear(1, 1, bias=False)
    start = model.weight.item()
    engine = accel.prepare(
        model, optimizer=lambda p: torch.optim.SGD(p, lr=0.5), precision="fp32", **settings
    )
    engine.train_step(torch.ones(1, 1), lambda model, rows: model(rows).sum())
    assert (start - model.weight.item(), engine.last_step.lr) == pytest.approx((rate, rate))


def test_the_scripts_own_random_stream_is_left_alone():
    torch.manual_seed(5)
    expected = torch.rand(3)
    torch.manual_seed(5)
    engine = accel.prepare(lambda: nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    engine.train_step(torch.ones(2, 2), lambda model, rows: model(rows).mean())
    assert torch.equal(torch.rand(3), expected)


def test_dropout_differs_between_steps_and_micro_batches(accelerator):
    masks = []

    def record(model, rows):
        output = model(rows)
        masks.append(tuple((output == 0).flatten().tolist()))
        return output.mean()

    engine = accel.prepare(nn.Sequential(nn.Linear(1, 64), nn.Dropout()), micro_batch=1)
    for _ in range(2):
        engine.train_step(torch.ones(2, 1), record)
    assert len(set(masks)) == 4


def test_a_prepared_model_can_be_copied_and_prepared_again():
    model = seeded()
    accel.prepare(model, precision="bf16", backend="cpu")
    again = accel.prepare(copy.deepcopy(model), **RECIPE)
    assert train(again, 3)[0] == pytest.approx(plain_loop(seeded(), 3)[0], rel=1e-5)


def test_a_batch_with_nothing_to_count_changes_nothing(caplog):
    engine = accel.prepare(Net, **RECIPE)
    batch = {**batch_at(0), "labels": torch.full_like(batch_at(0)["labels"], -100)}
    assert float(engine.train_step(batch, token_loss, count=count_tokens)) == 0
    torch.testing.assert_close(engine.state_dict(), seeded().state_dict(), atol=0, rtol=0)
    assert "no counted items" in caplog.text


def test_sparse_gradients_train():
    engine = accel.prepare(nn.Embedding(4, 2, sparse=True), backend="cpu", clip=1.0)
    before = engine.state_dict()["weight"]
    engine.train_step(torch.tensor([1]), lambda model, ids: model(ids).sum())
    assert (engine.state_dict()["weight"] != before).any(1).tolist() == [False, True, False, False]


def test_the_loader_shuffles_each_epoch_and_resumes_inside_the_second(tmp_path):
    def start():
        engine = accel.prepare(nn.Linear(1, 1), batch=4, seed=3)
        return engine, engine.loader(list(range(10)))

    engine, loader = start()
    epochs = [[batch.tolist() for batch in loader] for _ in range(3)]
    assert all(sorted(row for batch in epoch for row in batch) == list(range(10)) for epoch in epochs)
    assert epochs[0] != epochs[1] and len(loader) == 3

    engine, loader = start()
    list(loader)
    next(iter(loader))
    engine.save(tmp_path / "checkpoint")
    engine, loader = start()
    engine.load(tmp_path / "checkpoint")
    assert [batch.tolist() for _ in range(2) for batch in loader] == epochs[1][1:] + epochs[2]


def test_a_loader_made_for_each_epoch_goes_on_from_the_last():
    rows = list(range(10))
    kept, remade = (accel.prepare(nn.Linear(1, 1), batch=10) for _ in range(2))
    loader = kept.loader(rows)
    for _ in range(3):
        assert next(iter(remade.loader(rows, shuffle=False))).tolist() == rows
        assert next(iter(remade.loader(rows))).tolist() == next(iter(loader)).tolist()


def test_a_step_that_raised_leaves_no_gradients_behind():
    def fails_late(model, batch):
        if len(batch["labels"]) == 1:
            raise torch.OutOfMemoryError
        return token_loss(model, batch)

    engine = accel.prepare(Net, micro_batch=2, **RECIPE)
    with pytest.raises(torch.OutOfMemoryError):
        engine.train_step(batch_at(5), fails_late, count=count_tokens)
    assert train(engine, 3)[1] == pytest.approx(plain_loop(seeded(), 3)[1], rel=1e-5)


def test_a_tokenizers_batch_is_still_read_by_attribute():
    from transformers import BatchEncoding

    engine = accel.prepare(nn.Linear(1, 1), micro_batch=1)
    batch = BatchEncoding({"input_ids": torch.tensor([[1.0], [3.0]])})
    means, _ = engine.eval_step(engine.shard(batch), lambda model, rows: rows.input_ids.mean())
    assert (means["loss"], len(batch.input_ids)) == (2, 2)


def test_a_factory_that_ignores_the_masters_is_refused():
    model = nn.Linear(1, 1)
    with pytest.raises(accel.AccelError, match="Use its argument"):
        accel.prepare(model, optimizer=lambda _: torch.optim.SGD(model.parameters()), precision="fp16-master")


def test_a_spilled_build_gives_the_same_weights_from_files():
    def build():
        model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
        nn.init.trunc_normal_(model[0].weight)
        model[1].weight.data.mul_(2)
        return model

    expected = seeded(build)
    spilled = seeded(lambda: scratch_files.build_in_files(build))
    torch.testing.assert_close(spilled.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert "accel-weight" in spilled[0].weight.untyped_storage().filename


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("gpt2", "module or a function"),
        (lambda: 3, "must return a torch module"),
        (nn.ReLU(), "nothing to train"),
        (nn.Linear(1, 1, device="meta"), "no values yet"),
    ],
)
def test_what_is_no_model_is_refused(model, said):
    with pytest.raises(accel.AccelError, match=said):
        accel.prepare(model)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda engine: engine.step(), "engine.backward"),
        (lambda engine: engine.shard({"a": torch.ones(2), "b": torch.ones(3)}), r"\[2, 3\] rows"),
        (lambda engine: engine.train_step(torch.ones(2, 1), lambda m, x: m(x)), "one number"),
        (lambda engine: engine.train_step(torch.ones(2, 1), lambda m, x: m(x), count=lambda x: x), "count"),
        (lambda engine: engine.loader([1]), "batch=N"),
        (lambda engine: engine.loader([1], 1, drop_last=True), "drops none"),
        (lambda engine: engine.reduce(1, "median"), "sum, mean"),
    ],
)
def test_misuse_is_refused_with_the_fix(call, said):
    with pytest.raises(accel.AccelError, match=said):
        call(accel.prepare(nn.Linear(1, 1)))
