"""Counting, accumulation, schedules and metrics across ranks."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
from accel.parallel import world
from tests.engines.launching import on_each_rank
from tests.engines.reference import (
    ENGINES,
    RECIPE,
    VOCAB,
    Net,
    batch_at,
    count_tokens,
    plain_loop,
    seeded,
    token_loss,
    train,
)


def one_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


def unequal_token_step(**settings):
    """One token of loss 4 in one row, and five of loss 0.4 in another."""
    engine = accel.prepare(one_weight, optimizer=sgd, precision="fp32", **settings)
    tokens = torch.tensor([[4.0, 0, 0, 0, 0], [0.4] * 5])

    def mean_loss(model, rows):
        return model(rows[..., None]).sum() / rows.count_nonzero()

    loss = engine.train_step(engine.shard(tokens), mean_loss, count=torch.count_nonzero)
    return float(loss), 1 - engine.state_dict()["weight"].item()


def test_tokens_weigh_the_same_in_any_micro_batch(accelerator):
    assert unequal_token_step(micro_batch=1) == pytest.approx((1.0, 1.0))


def test_tokens_weigh_the_same_on_any_rank(on_ranks):
    for loss_and_gradient in on_ranks(unequal_token_step, 2):
        assert loss_and_gradient == pytest.approx((1.0, 1.0))


def rates():
    engine = accel.prepare(one_weight, lr=1.0, schedule="linear", warmup=10, steps=100)
    seen = []
    for _ in range(100):
        engine.train_step(engine.shard(torch.ones(4, 1)), lambda model, rows: model(rows).mean())
        seen.append(engine.last_step.lr)
    return seen


def test_the_schedule_does_not_depend_on_the_world_size(backend, on_ranks):
    expected = [step / 10 for step in range(1, 11)] + [1 - step / 90 for step in range(90)]
    assert rates() == pytest.approx(expected)
    assert on_ranks(rates, 4)[3] == pytest.approx(expected)


def metrics():
    engine = accel.prepare(one_weight, precision="fp32")
    rows = torch.tensor([[1.0], [2.0], [3.0], [4.0], [10.0]])
    own = engine.shard(rows)
    means = engine.eval_step(own, lambda model, part: {"loss": model(part).mean(), "twice": 2 * part.mean()})
    loaded = [engine.gather(batch) for batch in engine.loader(rows, batch=4, shuffle=False)]
    mixed = engine.reduce([0, 0.5][engine.rank]), engine.reduce(torch.tensor([0, 0.5][engine.rank])).item()
    others = [engine.reduce(engine.rank + 1, how) for how in ("mean", "max", "min")]
    return means, engine.gather(own).flatten().tolist(), torch.cat(loaded).flatten().tolist(), mixed, others


def test_each_row_counts_once_and_mixed_types_reduce(on_ranks):
    for (means, count), gathered, loaded, mixed, others in on_ranks(metrics, 2):
        assert (means, count) == (pytest.approx({"loss": 4.0, "twice": 8.0}), 5)
        assert gathered == loaded == [1, 2, 3, 4, 10]
        assert mixed == (0.5, 0.5)
        assert others == [1.5, 2, 1]


def full_batch(step):
    batch = batch_at(step, rows=8)
    return {**batch, "labels": batch["input_ids"].flip(1)}


def own_loop(engine_name, style):
    model = seeded()
    engine = accel.prepare(model, accumulation=4, **RECIPE, **ENGINES[engine_name])
    for step in range(3):
        rows = engine.shard(full_batch(step))
        for row in range(4):
            part = {name: column[row : row + 1].to(engine.hw.device) for name, column in rows.items()}
            engine.backward(token_loss(model, part), count=count_tokens(part) if style == "counted" else None)
            if style == "each" or row == 3:
                engine.step()
    return engine.steps, engine.state_dict()


OWN_LOOPS = [(engine, "each") for engine in ENGINES] + [("ddp", "counted"), ("zero2", "once")]


@pytest.mark.parametrize("case", OWN_LOOPS, ids="-".join)
def test_an_own_loop_updates_once_in_four_micro_batches(backend, case):
    model = seeded()
    plain_loop(model, 3, batch_at=full_batch)
    for steps, weights in on_each_rank(own_loop, 2, OWN_LOOPS, case, backend):
        assert steps == 3
        torch.testing.assert_close(weights, model.state_dict(), atol=1e-4, rtol=0)


def unclipped(stage):
    engine = accel.prepare(one_weight, optimizer=sgd, precision="fp32", engine="deepspeed", zero=stage)
    engine.train_step(engine.shard(torch.full((2, 1), 50.0)), lambda model, rows: model(rows).mean())
    return engine.state_dict()["weight"].item()


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed_does_not_clip_unasked(backend, stage):
    assert on_each_rank(unclipped, 2, [(0,), (1,), (2,), (3,)], (stage,), backend) == [-49, -49]


class Reentrant(Net):
    def forward(self, ids):
        hidden = checkpoint(self.blocks, self.frozen(self.tokens(ids)), use_reentrant=True)
        return self.head(hidden) * self.gain


def recomputed(engine_name, by):
    if by == "the model":
        return train(accel.prepare(Reentrant, micro_batch=2, **RECIPE, **ENGINES[engine_name]), 4)[0]
    return train(
        accel.prepare(Net, checkpoint_activations=True, micro_batch=2, **RECIPE, **ENGINES[engine_name]), 4
    )[0]


RECOMPUTED = [(name, by) for name in ("ddp", "fsdp", "zero3") for by in ("accel", "the model")]


@pytest.mark.parametrize("case", RECOMPUTED, ids="-".join)
def test_activation_checkpointing_with_frozen_and_unused_parameters(backend, case):
    assert on_each_rank(recomputed, 2, RECOMPUTED, case, backend)[0] == pytest.approx(
        plain_loop(seeded(), 4)[0], rel=1e-4
    )


class Routed(nn.Module):
    """Positive rows take one layer and negative rows the other."""

    def __init__(self):
        super().__init__()
        self.positive, self.negative = nn.Linear(1, 1), nn.Linear(1, 1)

    def forward(self, row):
        return (self.positive if row.item() > 0 else self.negative)(row)


def routed(engine_name):
    engine = accel.prepare(Routed, micro_batch=1, **RECIPE, **ENGINES.get(engine_name, {}))
    for rows in ([1.0, -1.0], [2.0, 3.0], [-1.0, 2.0]):
        engine.train_step(
            engine.shard(torch.tensor(rows)[:, None]), lambda model, row: model(row).square().mean()
        )
    return engine.state_dict()


ROUTED = [("ddp",), ("ddp-delayed",), ("fsdp",), ("zero0",), ("zero1",), ("zero2",), ("zero2-offload",)]


@pytest.mark.parametrize("case", ROUTED, ids="-".join)
def test_ranks_may_use_different_parameters(backend, case):
    torch.testing.assert_close(on_each_rank(routed, 2, ROUTED, case, backend)[0], routed("single"))


def sparse_and_in_place(*engine_names):
    def build():
        layers = [layer for _ in range(2) for layer in (nn.Linear(8, 8), nn.ReLU(inplace=True))]
        return nn.Sequential(nn.Embedding(VOCAB, 8, sparse=True), *layers, nn.Linear(8, VOCAB))

    engines = (accel.prepare(build, **RECIPE, **ENGINES.get(name, {})) for name in engine_names)
    return [train(engine, 3)[0] for engine in engines]


def test_sparse_embeddings_and_in_place_activations_train_on_shards(backend, on_ranks):
    expected = pytest.approx(sparse_and_in_place("single")[0], rel=1e-4)
    assert on_ranks(sparse_and_in_place, 2, "fsdp", "zero3")[0] == [expected, expected]


class Reordered(nn.Module):
    """The gradients of `a` and `b` arrive in an order that depends on the row."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, row):
        if row.item() > 0:
            return (self.a * row).sum() + (self.b * 3).sum()
        return (self.b * 3).sum() + (self.a * row).sum()


def reordered(stage):
    engine = accel.prepare(Reordered, optimizer=sgd, precision="fp32", zero=stage)
    engine.train_step(engine.shard(torch.tensor([[4.0], [-2.0]])), lambda model, row: model(row))
    return {name: weight.tolist() for name, weight in engine.state_dict().items()}


@pytest.mark.parametrize("stage", [2, 3])
def test_gradients_may_arrive_in_another_order_on_each_rank(backend, stage):
    assert on_each_rank(reordered, 2, [(2,), (3,)], (stage,), backend)[0] == {"a": [0] * 4, "b": [-2] * 4}


def count_reductions():
    engine = accel.prepare(Net, engine="ddp", micro_batch=1, **RECIPE)
    calls = []

    def counting_hook(_, bucket):
        calls.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    engine._data_parallel._reducer.register_comm_hook(None, counting_hook)
    train(engine, 2)
    return calls


def test_ddp_reduces_once_a_step(backend, on_ranks):
    assert on_ranks(count_reductions, 2) == [[0, 0], [0, 0]]


def odd_size():
    engine = accel.prepare(nn.Linear(1025, 1, bias=False), optimizer=sgd, precision="fp32", zero=1)
    before = engine.state_dict()["weight"]
    engine.train_step(torch.ones(1, 1025), lambda model, rows: model(rows).sum())
    return before - engine.state_dict()["weight"]


def test_zero_takes_an_odd_number_of_parameters(backend, on_ranks):
    torch.testing.assert_close(on_ranks(odd_size, 2)[0], torch.ones(1, 1025))


def under_zero_init():
    from accel.backends.deepspeed import load

    with load(accel.get_accelerator().device_type).zero.Init(remote_device="cpu", dtype=torch.float32):
        model = Net()
    with pytest.raises(accel.AccelError, match="zero=3"):
        accel.prepare(model, engine="ddp")
    engine = accel.prepare(model, zero=3, **RECIPE)
    return engine.state_dict(), train(engine, 4)[0]


def test_a_model_built_under_zero_init_trains(backend, on_ranks):
    start, losses = on_ranks(under_zero_init, 2)[0]
    model = Net()
    model.load_state_dict(start)
    assert losses == pytest.approx(plain_loop(model, 4)[0], rel=1e-4)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],login", "gpu07"), ("a,b", "a"), ("r[1-2]n[3,4]", "r1n3"), ("one", "one")],
)
def test_first_node_of_a_slurm_list(nodes, first):
    assert world.first_node(nodes) == first
