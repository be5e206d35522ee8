"""Writes what a release stores and offers: `python -m tests.released.record FOLDER`, at that release."""

import argparse
import dataclasses
import inspect
import json
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.engines.base import Engine
from accel.engines.optimizers.report import StepReport
from accel.launchers.cli import main
from accel.launchers.flags import build_parser
from accel.plan.settings import Settings
from accel.testing import run_ranks

STOP, END = 4, 8
# Each checkpoint's world size and settings.
CHECKPOINTS = {
    "adamw": (2, {"engine": "fsdp", "weight_decay": 0.1, "schedule": "cosine", "warmup": 2, "steps": END}),
    "factory": (1, {"optimizer": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), "warmup": 6}),
}
TEXT = "".join(f"{n} times {n} is {n * n}.\n" for n in range(150))
RUN = ["--layers", "1", "--hidden", "8", "--heads", "2", "--seq-len", "8", "--tokenizer", "chars"]
RUN += ["--batch", "4", "--steps", str(END), "--precision", "fp32"]


def model():
    return nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))


def start(settings):
    engine = accel.prepare(model, precision="fp32", backend="cpu", batch=4, seed=1, **settings)
    rows = torch.arange(40.0).view(10, 4).sin()
    return engine, engine.loader(rows)


def train(engine, loader, steps):
    losses = []
    while engine.steps < steps:
        rows = next(iter(loader))
        losses.append(float(engine.train_step(rows, lambda net, x: F.mse_loss(net(x[:, :3]), x[:, 3:]))))
    return losses


def save_and_go_on(name, folder):
    engine, loader = start(CHECKPOINTS[name][1])
    train(engine, loader, STOP)
    engine.save(folder / name, extra={"name": name})
    return train(engine, loader, END)


def arguments(function):
    """Each argument as `name`, `*name`, `**name` or `name=default`, with `*` before keyword-only ones."""
    signature = inspect.signature(function)
    bare = [argument.replace(annotation=argument.empty) for argument in signature.parameters.values()]
    # A set prints in another order in each process.
    bare = [a.replace(default=sorted(a.default)) if isinstance(a.default, frozenset) else a for a in bare]
    return [
        f"*, {argument}" if argument.kind == argument.KEYWORD_ONLY else str(argument) for argument in bare
    ]


def surface():
    """Each public name, with its arguments if it has any."""
    public = {"Engine": Engine, "StepReport": StepReport}
    for module in map(import_module, ("accel", "accel.models", "accel.optim", "accel.testing", "accel.ops")):
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, owner in list(public.items()):
        for base in owner.__mro__ if inspect.isclass(owner) else ():
            members = vars(base) if base.__module__.startswith("accel") else ()
            public |= {f"{name}.{key}": getattr(owner, key) for key in members if not key.startswith("_")}
    del public["Engine"]
    names = {
        name: arguments(value) if callable(value) and not name.endswith(("Error", "NoSuchHardware")) else []
        for name, value in public.items()
    }
    names |= {f"setting {field.name}": [] for field in dataclasses.fields(Settings)}
    for command, parser in build_parser().commands.items():
        for action in parser._actions:
            if not isinstance(action, argparse._HelpAction):
                choices = sorted(map(str, action.choices or ()))
                names |= {f"accel {command} {flag}": choices for flag in action.option_strings}
    return names


def record(folder):
    losses = {
        name: run_ranks(save_and_go_on, ranks, name, folder)[0] for name, (ranks, _) in CHECKPOINTS.items()
    }
    scratch = Path(tempfile.gettempdir(), "released")
    scratch.mkdir()
    (scratch / "squares.txt").write_text(TEXT)
    run = scratch / "run"
    assert not main(["train", *RUN, "--data", scratch / "squares.txt", "--out", run, "--stop-at", STOP])
    shutil.copytree(run, folder / "run", ignore=shutil.ignore_patterns(".lock", "*.png"))
    assert not main(["train", "--resume", "--out", run])
    losses["run"] = [json.loads(row)["loss"] for row in (run / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(scratch)
    (folder / "losses.json").write_text(json.dumps(losses) + "\n")
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())]
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.released import record as by_name

    by_name.record(Path(sys.argv[1]).resolve())
