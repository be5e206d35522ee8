"""The layers, optimizers, schedulers and data that a script is made of. Nothing here knows of accel."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset, default_collate

WIDTH, CLASSES, STEPS = 5, 3, 6


def linear() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


class Layer(nn.Module):
    """Takes hidden states, and each row's class, by which it may branch."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        return x + self.inner(x).tanh()


class Twice(Layer):
    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        return self.inner(self.inner(x).tanh())


class Unused(Layer):
    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        return x


class Recomputed(Layer):
    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        return x + checkpoint(self.inner, x, use_reentrant=False).tanh()


class Lookup(Layer):
    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        return x + self.inner(kind)


class Stack(Layer):
    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        for block in self.inner.children():
            x = x + block(x)
        return x


class Experts(Layer):
    """An expert that gets no row is not called."""

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        out = x.clone()
        for number, expert in enumerate(self.inner.children()):
            rows = (kind == number).nonzero()[:, 0]
            if len(rows):
                out = out.index_add(0, rows, expert(x[rows]))
        return out


class Chosen(Layer):
    """The layer is always called, and its output is used only for one class."""

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        output, rows = self.inner.get_submodule("0")(x), kind == 1
        return x + output * rows[:, None] if rows.any() else x


class Gain(nn.Module):
    """A parameter that only one class uses, and a buffer."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(shape))
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        rows = kind == 0
        return x + self.shift + (x * self.gain * rows[:, None] if rows.any() else 0)


class Warming(nn.Module):
    """Counts its training passes in a buffer and in extra state."""

    passes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))
        self.calls = 0

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        self.passes += self.training
        self.calls += self.training
        return x * (1 + self.passes / 50 + self.calls / 70)

    def get_extra_state(self) -> Any:
        return {"calls": self.calls}

    def set_extra_state(self, state: Any) -> None:
        self.calls = state["calls"]


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.SiLU(inplace=True), nn.Linear(7, WIDTH))


def _tied() -> nn.Module:
    first, second = linear(), linear()
    second.weight = first.weight
    return Stack(nn.ModuleList([first, second]))


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "blocks": lambda: Stack(nn.ModuleList([_mlp(), _mlp()])),
    "layer norm": lambda: Layer(nn.Sequential(nn.LayerNorm(WIDTH), linear())),
    "tied": _tied,
    "twice": lambda: Twice(linear()),
    "unused": lambda: Unused(linear()),
    "frozen": lambda: Layer(linear().requires_grad_(False)),
    "recomputed": lambda: Recomputed(_mlp()),
    "embedding": lambda: Lookup(nn.Embedding(CLASSES, WIDTH)),
    "experts": lambda: Experts(nn.ModuleList([_mlp() for _ in range(CLASSES)])),
    "chosen": lambda: Chosen(nn.ModuleList([linear()])),
    "gain": lambda: Gain((WIDTH,)),
    "weight norm": lambda: Layer(parametrizations.weight_norm(linear())),
    "scalar": lambda: Gain(()),
    # The large eps keeps a batch of two or three rows well conditioned.
    "batch norm": lambda: Layer(nn.BatchNorm1d(WIDTH, eps=0.1)),
    "cumulative batch norm": lambda: Layer(nn.BatchNorm1d(WIDTH, eps=0.1, momentum=None, affine=False)),
    "warming": Warming,
}
# What these compute depends on how a batch is cut into micro-batches, on one device too.
PER_PASS = ("batch norm", "cumulative batch norm", "warming")


class Net(nn.Module):
    def __init__(self, layers: tuple[str, ...]) -> None:
        super().__init__()
        self.stem = nn.Linear(4, WIDTH)
        self.layers = nn.ModuleDict({str(number): LAYERS[name]() for number, name in enumerate(layers)})
        self.late, self.head = linear(), nn.Linear(WIDTH, 2)

    def forward(self, x: Tensor, kind: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.layers.values():
            x = layer(x, kind)
        return self.head(self.late(x).tanh())


def critic() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


class SoftSign(optim.Optimizer):
    """An optimizer that accel has never heard of. It decays only matrices."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.5)
                weight -= group["lr"] * (mean / (mean.abs() + 0.1) + 0.1 * (weight.dim() > 1) * weight)


# With the usual eps, an adaptive rule blows rounding noise in a gradient of zero up to a whole step.
OPTIMIZERS: dict[str, Callable[[Any], optim.Optimizer]] = {
    "SGD": lambda groups: optim.SGD(groups, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "AdamW": lambda groups: optim.AdamW(groups, 0.02, eps=1e-3),
    "Adam": lambda groups: optim.Adam(groups, 0.02, eps=1e-3, weight_decay=0.01, amsgrad=True),
    "NAdam": lambda groups: optim.NAdam(groups, 0.02, eps=1e-3),
    "RAdam": lambda groups: optim.RAdam(groups, 0.02, eps=1e-3),
    "Adamax": lambda groups: optim.Adamax(groups, 0.02, eps=1e-3),
    "RMSprop": lambda groups: optim.RMSprop(groups, 0.005, eps=1e-3, momentum=0.5, centered=True),
    "Adagrad": lambda groups: optim.Adagrad(groups, 0.05, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adadelta": lambda groups: optim.Adadelta(groups, 1.0, eps=1e-3),
    "ASGD": lambda groups: optim.ASGD(groups, 0.05, t0=2),
    "SoftSign": SoftSign,
    "Adafactor": lambda groups: optim.Adafactor(groups, 0.02, eps=(1e-2, 1e-3)),
}

SCHEDULERS: dict[str, Callable[[Any], Any]] = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4], 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS + 2),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 3)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 0.03, total_steps=STEPS + 3, cycle_momentum="betas" in optimizer.defaults
    ),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.2), lr_scheduler.ExponentialLR(optimizer, 0.7)], [3]
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=1, threshold=0.3
    ),
}


def samples(count: int, seed: int) -> list[dict[str, Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    x, kinds = (
        torch.randn(count, 4, generator=generator),
        torch.randint(CLASSES, (count,), generator=generator),
    )
    return [{"x": row, "kind": kind, "y": row[:2].sin() + kind} for row, kind in zip(x, kinds, strict=True)]


def centred(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """A collate function that needs the whole batch."""
    batch = default_collate(rows)
    return {**batch, "x": batch["x"] - batch["x"].mean(0)}


class Stream(IterableDataset):
    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)
