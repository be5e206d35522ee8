"""A script drawn from a seed, and its two runs: a plain loop on one device, and the same through accel."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import accel
from benchmarks.differential import parts
from benchmarks.differential.parts import STEPS

ENGINES: dict[str, dict[str, Any]] = {
    "single": {"engine": "single"},
    "ddp": {"engine": "ddp"},
    "ddp-delayed": {"engine": "ddp", "delay_allreduce": True},
    "fsdp": {"engine": "fsdp"},
    "fsdp-offload": {"engine": "fsdp", "offload": "all"},
    **{f"zero{stage}": {"engine": "deepspeed", "zero": stage} for stage in range(4)},
}
DECAY = 0.8


@dataclass(frozen=True)
class Script:
    seed: int
    layers: tuple[str, ...]
    optimizer: str
    # "object", "warm" for one that has already stepped, "two" that share the parameters out, or "factory".
    given_as: str
    grouped: bool
    scheduler: str | None
    # "train_step", "micro-batches", "own loop" or "accumulating loop".
    loop: str
    data: str
    batch: int
    clip: float
    # What the script does before step `event_at`.
    event: str | None
    event_at: int
    has_critic: bool
    has_average: bool
    recompute: bool
    engine: str
    # The step before which the run is saved, and built anew under `second_engine`.
    resume_at: int | None
    second_engine: str


def draw(seed: int, engines: list[str]) -> Script:
    chance = random.Random(seed)

    def one_of(weights: dict[Any, float]) -> Any:
        return chance.choices(list(weights), list(weights.values()))[0]

    loop = one_of(dict.fromkeys(("train_step", "micro-batches", "own loop", "accumulating loop"), 1))
    layers = {name: 1.0 for name in parts.LAYERS if loop != "micro-batches" or name not in parts.PER_PASS}
    layers |= {"experts": 2, "scalar": 0.15}
    events = {
        None: 12,
        "write rate": 3,
        "freeze": 3,
        "thaw": 3,
        "unfreeze": 0.7,
        "add group": 0.5,
        "clamp": 1,
    }
    event = one_of(events | ({"drop": 3} if loop.endswith("loop") else {}))
    given_as = one_of({"object": 4, "warm": 1, "two": 1, "factory": 0 if event == "add group" else 1})
    scheduler = one_of({None: 3, **dict.fromkeys(parts.SCHEDULERS, 1)})
    optimizers = {**dict.fromkeys(parts.OPTIMIZERS, 1.0), "AdamW": 3, "Adafactor": 0.25}
    if event == "add group" and torch.__version__ < "2.13":
        # An older Adagrad fails on an added group in the plain loop too.
        del optimizers["Adagrad"]
    return Script(
        seed=seed,
        layers=tuple(one_of(layers) for _ in range(chance.randint(1, 4))),
        optimizer=one_of(optimizers),
        given_as=given_as,
        grouped=chance.random() < 0.5,
        # torch's schedulers take no group after they are made.
        scheduler=None if event == "add group" else scheduler,
        loop=loop,
        data=one_of(dict.fromkeys(("in order", "shuffled", "generator", "weighted", "collate", "stream"), 1)),
        batch=chance.randint(3, 7),
        clip=one_of({0.0: 1, 0.5: 1}),
        event=event,
        event_at=chance.randrange(1, STEPS - 1),
        has_critic=chance.random() < 0.15,
        has_average=chance.random() < 0.2,
        recompute=chance.random() < 0.1 and loop == "micro-batches",
        engine=chance.choice(engines),
        resume_at=chance.randrange(1, STEPS) if chance.random() < 0.4 else None,
        second_engine=chance.choice(engines),
    )


class Objects:
    """What the script makes before its loop."""

    def __init__(self, script: Script, seed: int) -> None:
        torch.manual_seed(seed)
        self.script, self.model, self.critic = script, parts.Net(script.layers), parts.critic()
        self.critic_optimizer = torch.optim.SGD(self.critic.parameters(), 0.05, momentum=0.5)
        self.model.late.requires_grad_(script.event not in ("unfreeze", "add group"))
        named = list(self.model.named_parameters())
        self.second_optimizers = []
        if script.given_as == "two":
            named = [pair for pair in named if not pair[0].startswith("head")]
            self.second_optimizers = [parts.OPTIMIZERS["AdamW"](self.model.head.parameters())]
        self.optimizer = self.make_optimizer(named)
        self.scheduler = self.make_scheduler(self.optimizer)
        self.validation = parts.centred(parts.samples(5, 0))
        if script.given_as == "warm":
            error(self.model, self.validation).backward()
            self.optimizer.step()
            self.model.zero_grad()
        self.loader = self._make_loader()

    def make_optimizer(self, named: list[tuple[str, Any]]) -> torch.optim.Optimizer:
        named = [pair for pair in named if self.script.event != "add group" or "late" not in pair[0]]
        groups: list[dict[str, Any]] = [{"params": [weight for _, weight in named]}]
        if self.script.grouped:
            groups = [
                {
                    "params": [weight for name, weight in named if "bias" in name],
                    "weight_decay": 0,
                    "lr": 0.01,
                },
                {"params": [weight for name, weight in named if "bias" not in name]},
            ]
        return parts.OPTIMIZERS[self.script.optimizer](groups)

    def make_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return parts.SCHEDULERS[self.script.scheduler](optimizer) if self.script.scheduler else None

    def _make_loader(self) -> DataLoader:
        script = self.script
        # The last batch of an epoch has two rows, so one of three ranks gets none.
        rows: Any = parts.samples(3 * script.batch + 2, script.seed)
        options: dict[str, Any] = {
            "in order": {},
            "shuffled": {"shuffle": True},
            "generator": {"shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(1)},
            "weighted": {"sampler": WeightedRandomSampler(range(1, len(rows) + 1), len(rows))},
            "collate": {"collate_fn": parts.centred},
            "stream": {},
        }[script.data]
        return DataLoader(parts.Stream(rows) if script.data == "stream" else rows, script.batch, **options)

    def act(self, step: int) -> None:
        """What the script does to its objects before a step."""
        event, at, late = self.script.event, self.script.event_at, self.model.late
        if event == "write rate" and step == at:
            self.optimizer.param_groups[-1]["lr"] /= 4
        if event == "clamp" and step >= at:
            with torch.no_grad():
                late.weight.clamp_(-0.2, 0.2)
        if event in ("freeze", "thaw", "unfreeze", "add group"):
            late.requires_grad_((step < at) if event == "freeze" else (step >= at))
        if (
            event == "add group"
            and step >= at
            and len(self.optimizer.param_groups) == 1 + self.script.grouped
        ):
            self.optimizer.add_param_group({"params": list(late.parameters()), "lr": 0.01})

    def drops(self, step: int) -> bool:
        """Whether the script throws this step's gradients away."""
        return self.script.event == "drop" and step == self.script.event_at

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        output = model(batch["x"], batch["kind"])
        loss = F.mse_loss(output, batch["y"])
        return loss + self.critic(output).mean() if self.script.has_critic else loss


def error(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return F.mse_loss(model(batch["x"], batch["kind"]), batch["y"])


def critic_loss(critic: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return (critic(batch["y"]) - 1).square().mean()


def _endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def run_plain(script: Script) -> dict[str, Any]:
    own = Objects(script, script.seed)
    model, optimizer, batches = own.model, own.optimizer, _endless(own.loader)
    passes = 2 if script.loop == "accumulating loop" else 1
    average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    validation = []
    for step in range(STEPS):
        own.act(step)
        model.zero_grad()
        for _ in range(passes):
            batch = next(batches)
            (own.loss(model, batch) / passes).backward()
        if script.clip:
            nn.utils.clip_grad_norm_(model.parameters(), script.clip)
        if not own.drops(step):
            for one in (optimizer, *own.second_optimizers):
                one.step()
            for name, weight in model.named_parameters():
                average[name].lerp_(weight.detach(), 1 - DECAY)
        if script.has_critic:
            own.critic_optimizer.zero_grad()
            critic_loss(own.critic, batch).backward()
            own.critic_optimizer.step()
        with torch.no_grad():
            validation.append(float(error(model.eval(), own.validation)))
        model.train()
        if own.scheduler and (script.scheduler == "plateau" or not own.drops(step)):
            own.scheduler.step(*validation[-1:] if script.scheduler == "plateau" else ())
    return _outcome(script, validation, model.state_dict(), own.critic.state_dict(), average)


def run_accel(script: Script, folder: Path) -> dict[str, Any]:
    own, saved, batches = _prepared(script, script.seed, script.engine)
    validation = []
    for step in range(STEPS):
        if step == script.resume_at:
            accel.save(folder, saved)
            own, saved, batches = _prepared(script, script.seed + 1, script.second_engine)
            if script.event == "add group" or script.given_as == "factory":
                own.act(step - 1)
            accel.load(folder, saved)
        engine = saved["model"]
        own.act(step)
        if script.loop in ("train_step", "micro-batches"):
            batch = next(batches)
            engine.train_step(batch, own.loss)
        while engine.steps == step:
            batch = next(batches)
            engine.backward(own.loss(own.model, batch))
            if own.drops(step):
                own.optimizer.zero_grad()
            engine.step()
            own.optimizer.zero_grad()
        if script.has_critic:
            saved["critic"].train_step(batch, critic_loss)
        validation.append(engine.eval_step(engine.shard(own.validation), error)[0]["loss"])
        if script.scheduler == "plateau":
            engine.scheduler.step(validation[-1])
    states = [saved[name].state_dict() if name in saved else {} for name in ("model", "critic", "average")]
    average = {name: states[2].get(name) for name, _ in own.model.named_parameters()}
    return _outcome(script, validation, states[0], states[1], average)


def _prepared(script: Script, seed: int, engine_name: str) -> tuple[Objects, dict[str, Any], Iterator[Any]]:
    own = Objects(script, seed)
    # Buckets of a few numbers make even these models reduce in the middle of the backward pass.
    layout = {"precision": "fp32", "bucket_mb": 1e-4, **ENGINES[engine_name]}
    if layout.get("zero"):
        layout["deepspeed_config"] = {
            "zero_optimization": {"stage": layout["zero"], "reduce_bucket_size": 60}
        }
    given = {"optimizer": [own.optimizer, *own.second_optimizers], "scheduler": own.scheduler}
    if script.given_as == "factory":
        given["optimizer"] = lambda weights: own.make_optimizer(weights.named_parameters())
        given["scheduler"] = own.make_scheduler if script.scheduler else None
    engine = accel.prepare(
        own.model,
        clip=script.clip,
        micro_batch=2 if script.loop == "micro-batches" else None,
        accumulation=2 if script.loop == "accumulating loop" else None,
        checkpoint_activations=script.recompute,
        **given,
        **layout,
    )
    if script.given_as == "factory":
        own.optimizer = engine.optimizer
    saved: dict[str, Any] = {"model": engine}
    if script.has_critic:
        saved["critic"] = accel.prepare(own.critic, optimizer=own.critic_optimizer, **layout)
    if script.has_average:
        saved["average"] = engine.ema(DECAY)
    return own, saved, _endless(engine.loader(own.loader, device=engine.hw.device))


def _outcome(
    script: Script, validation: list[float], model: Any, critic: Any, average: Any
) -> dict[str, Any]:
    outcome = {"validation": validation, "model": dict(model)}
    outcome |= {"critic": dict(critic)} if script.has_critic else {}
    return outcome | ({"average": average} if script.has_average else {})
