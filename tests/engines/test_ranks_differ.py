"""Models and scripts that do something else on each rank give one process's result, or stop."""

import logging
from functools import cache

import pytest
import torch
from torch import nn

import accel
from accel.models import build_model
from tests.engines.launching import on_each_rank
from tests.engines.reference import ENGINES

SHARDING = ["fsdp", "zero2", "zero3"]


def rows():
    """The first rank gets the four around -3, and the second the four around 3."""
    noise = torch.randn(8, 2, generator=torch.Generator().manual_seed(0)) / 2
    return noise + torch.tensor([-3.0] * 4 + [3.0] * 4)[:, None]


def loss_of(model, x):
    return (model(x).float() - x[:, :1].sin()).square().mean()


def with_penalty(model, x):
    return loss_of(model, x) + model.head.bias.sum()


class Experts(nn.Module):
    def __init__(self, make=lambda: nn.Linear(2, 2)):
        super().__init__()
        self.experts, self.head = nn.ModuleList([make(), make()]), nn.Linear(2, 1)

    def forward(self, x):
        parts = [x[x[:, 0] < 0], x[x[:, 0] >= 0]]
        outputs = [expert(part) for expert, part in zip(self.experts, parts, strict=True) if len(part)]
        return self.head(torch.cat(outputs).tanh())


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(2, 2) for _ in range(4)), nn.Linear(2, 1)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh() if torch.rand(()) < 0.6 else x
        return self.head(x)


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return super().forward(x) * self.temperature


MODELS = {
    "scalar": Tempered,
    "experts": Experts,
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)),
    "torch's own": lambda: nn.Sequential(nn.SyncBatchNorm(2), nn.Linear(2, 1)),
    "layer drop": LayerDrop,
    "norm in a branch": lambda: Experts(lambda: nn.BatchNorm1d(2)),
}


def start(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


@cache
def plain(name, loss_fn=loss_of):
    model, optimizer = start(name)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(loss_fn(model, rows()))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).tolist(), loss_of(model.eval(), rows()).item(), model.state_dict()


def trained(name, engine_name, precision="fp32", loss_fn=loss_of):
    model, optimizer = start(name)
    settings = {"precision": precision, "initial_loss_scale": 64, **ENGINES[engine_name]}
    engine = accel.prepare(model, optimizer=optimizer, **settings)
    losses = [float(engine.train_step(engine.shard(rows()), loss_fn)) for _ in range(4)]
    return losses, engine.eval_step(engine.shard(rows()), loss_of)[0]["loss"], engine.state_dict()


def penalised(engine_name):
    return trained("experts", engine_name, loss_fn=with_penalty)


def own_rates():
    model, optimizer = start("experts")
    engine = accel.prepare(model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] /= 1 + engine.rank
    engine.train_step(engine.shard(rows()), loss_of)


def unfrozen(engine_name, precision="fp32"):
    """The first expert, which only the first rank uses, joins the optimizer before the second step."""
    model, _ = start("experts")
    late = model.experts[0].requires_grad_(False)
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.05, momentum=0.5)
    if engine_name:
        engine = accel.prepare(model, optimizer=optimizer, precision=precision, **ENGINES[engine_name])
    for step in range(4):
        if step == 1:
            optimizer.add_param_group({"params": late.requires_grad_().parameters()})
        optimizer.zero_grad()
        if engine_name:
            engine.backward(loss_of(model, engine.shard(rows())))
            engine.step()
        else:
            loss_of(model, rows()).backward()
            optimizer.step()
    return dict((engine if engine_name else model).state_dict())


class Tracking(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("centre", torch.zeros(2))

    def forward(self, x):
        if self.training:
            self.centre = x.mean(0)
        return super().forward(x - self.centre)


def later_warnings():
    warnings = []
    logging.getLogger("accel").addFilter(lambda record: warnings.append(record.getMessage()) or True)
    return warnings


def own_buffer():
    warnings = later_warnings()
    engine = accel.prepare(Tracking, precision="fp32")
    engine.train_step(engine.shard(rows()), loss_of)
    saved = Tracking().eval()
    saved.load_state_dict(engine.state_dict())
    return engine.eval_step(engine.shard(rows()), loss_of)[0]["loss"], loss_of(saved, rows()).item(), warnings


def distilled(engine_name):
    teacher, (student, optimizer) = start("layer drop")[0].head.requires_grad_(False), start("experts")
    teacher = nn.Sequential(nn.Identity(), teacher)
    engine = accel.prepare(student, optimizer=optimizer, precision="fp32")
    sharded = accel.prepare(teacher, precision="fp32", engine=engine_name)
    for _ in range(2):
        engine.train_step(engine.shard(rows()), lambda model, x: (model(x) - sharded(x)).square().mean())
    return engine.state_dict()


def wasserstein(engine_name):
    """One loader feeds both models, with 5 rows and then 3, and the critic's weights are clamped."""
    (generator, _), (critic, _) = start("layer drop"), start("scalar")
    generator = generator.layers[0]
    optimizers = {one: torch.optim.SGD(one.parameters(), 0.05) for one in (generator, critic)}
    loader, engines = torch.utils.data.DataLoader(rows(), 5), {}
    if engine_name:
        settings = {"precision": "fp32", **ENGINES[engine_name]}
        engines = {one: accel.prepare(one, optimizer=own, **settings) for one, own in optimizers.items()}
        loader = engines[generator].loader(loader)

    def update(model, loss):
        model.zero_grad()
        engines[model].backward(loss) if engines else loss.backward()
        engines.get(model, optimizers[model]).step()

    for x in loader:
        update(critic, (critic(generator(x).detach()) - critic(x)).mean())
        critic.weight.data.clamp_(-0.1, 0.1)
        update(generator, -critic(generator(x)).mean())
    return [dict(engines.get(one, one).state_dict()) for one in optimizers]


def clipped_by_the_script(engine_name):
    warnings = later_warnings()
    model, optimizer = start("scalar")
    engine = accel.prepare(model, optimizer=optimizer, precision="fp32", **ENGINES[engine_name])
    engine.backward(loss_of(model, engine.shard(rows())))
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    engine.step()
    return "pass clip=" in "".join(warnings)


def clamped_under_zero_3():
    engine = accel.prepare(Tempered, precision="fp32", zero=3)
    with torch.no_grad():
        engine.model.temperature.clamp_(0, 0.1)
    engine.train_step(engine.shard(rows()), loss_of)


def gradient_penalty():
    engine = accel.prepare(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), engine="fsdp")
    x = engine.shard(rows()).requires_grad_()
    engine.backward(torch.autograd.grad(engine(x).sum(), x, create_graph=True)[0].norm())


def language_model():
    model = build_model("gpt2", layers=2, hidden=8, heads=2, seq_len=6, vocab_size=11)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), torch.arange(24).view(4, 6) % 11


def split(axis):
    model, optimizer, ids = language_model()
    model(ids, labels=ids)["loss"].backward()
    optimizer.step()
    engine = accel.prepare(model, optimizer=optimizer, precision="fp32", **{axis: 2})
    torch.manual_seed(engine.rank)
    drawn = {}

    def with_a_draw(model, part):
        drawn.setdefault((model.training, part.sum().item()), set()).add(torch.rand(()).item())
        return model(part, labels=part)["loss"]

    engine.train_step(ids, with_a_draw)
    engine.eval_step(ids, with_a_draw)
    return drawn, engine.state_dict()


def run(function, *arguments):
    try:
        return function(*arguments)
    except accel.AccelError as error:
        return str(error)


SAME = [
    *(("experts", engine) for engine in ("ddp", *SHARDING, "zero3-offload")),
    *(("batch norm", engine) for engine in ("ddp", "fsdp", "zero3")),
    ("torch's own", "ddp"),
    ("scalar", "fsdp"),
]
HALVES = [
    ("scalar", "fsdp", "bf16"),
    ("experts", "fsdp", "fp16"),
    ("experts", "zero3", "bf16"),
    ("batch norm", "ddp", "fp16-master"),
]
UNFROZEN = [
    *((engine, "fp32") for engine in (*SHARDING, "zero1", "zero3-offload")),
    ("zero2", "bf16"),
    ("zero3", "bf16"),
]
CASES = [
    *((trained, *case) for case in (*SAME, *HALVES)),
    *((trained, "layer drop", engine) for engine in ("ddp", *SHARDING)),
    *((trained, "norm in a branch", engine) for engine in ("ddp", "fsdp")),
    *((distilled, engine) for engine in ("ddp", "fsdp")),
    *((split, axis) for axis in ("pipeline", "tensor_parallel")),
    *((function,) for function in (own_rates, own_buffer)),
    *((unfrozen, *case) for case in UNFROZEN),
    *((wasserstein, engine) for engine in ("ddp", "fsdp", "zero2")),
    *((clipped_by_the_script, engine) for engine in ("ddp", "zero1", "zero3")),
    *((function,) for function in (clamped_under_zero_3, gradient_penalty)),
    *((penalised, engine) for engine in ("fsdp", "zero3")),
]


def results(*case):
    return on_each_rank(run, 2, CASES, case)


@pytest.mark.parametrize("case", SAME, ids="-".join)
def test_the_losses_the_evaluation_and_the_weights_are_one_processs(case):
    torch.testing.assert_close(results(trained, *case), [plain(case[0])] * 2, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", HALVES, ids="-".join)
def test_they_are_close_to_it_in_half_precision(case):
    torch.testing.assert_close(results(trained, *case), [plain(case[0])] * 2, atol=0.03, rtol=0)


@pytest.mark.parametrize("engine", SHARDING)
def test_each_rank_may_drop_other_layers(engine):
    expected, found = (results(trained, "layer drop", name)[0] for name in ("ddp", engine))
    torch.testing.assert_close(found[::2], expected[::2], atol=1e-5, rtol=0)


def test_a_weight_used_outside_its_module_counts():
    torch.testing.assert_close(
        results(penalised, "fsdp")[0], plain("experts", with_penalty), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ((trained, "norm in a branch", "ddp"), "rank 0 reached the batch norm experts.0 and rank 1"),
        ((trained, "norm in a branch", "fsdp"), "rank 0 reached the batch norm experts.0 and rank 1"),
        ((own_rates,), "different learning rates"),
        ((penalised, "zero3"), "head.bias was used outside"),
        ((clamped_under_zero_3,), "wrote into temperature"),
        ((gradient_penalty,), "gradient penalty"),
    ],
)
def test_what_would_be_another_result_stops_every_rank(case, said):
    assert all(said in message for message in results(*case))


def test_a_buffer_that_follows_a_ranks_rows_is_evaluated_as_saved_and_pointed_out():
    evaluated, saved, warnings = results(own_buffer)[0]
    assert evaluated == pytest.approx(saved) and "The buffer centre depends" in warnings[0]


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2"])
def test_a_gan_in_the_scripts_own_loop_ends_with_the_plain_loops_weights(engine):
    torch.testing.assert_close(results(wasserstein, engine), [wasserstein(None)] * 2, atol=1e-6, rtol=0)


def test_a_scripts_own_clipping_is_pointed_out_where_it_sees_other_gradients():
    warned = [results(clipped_by_the_script, one)[0] for one in ("ddp", "zero1", "zero3")]
    assert warned == [False, True, True]


@pytest.mark.parametrize(("engine", "precision"), UNFROZEN)
def test_a_layer_that_was_frozen_at_first_trains_on_shards(engine, precision):
    tolerance = 1e-5 if precision == "fp32" else 3e-3
    torch.testing.assert_close(
        results(unfrozen, engine, precision), [unfrozen(None)] * 2, atol=tolerance, rtol=0
    )


def test_a_frozen_teacher_can_be_sharded():
    torch.testing.assert_close(results(distilled, "fsdp"), results(distilled, "ddp"))


@pytest.mark.parametrize("axis", ["pipeline", "tensor_parallel"])
def test_a_split_model_takes_an_optimizer_and_its_ranks_draw_alike_in_the_loss_function(axis):
    (drawn, weights), (other_drawn, _) = results(split, axis)
    assert drawn == other_drawn and len(set.union(*drawn.values())) == len(drawn) > 1
    model, optimizer, ids = language_model()
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids)["loss"].backward()
        optimizer.step()
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-5, rtol=0)
