"""The switches that decide what a model's call computes, so that a later call can repeat it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# Training mode, and peft's choice of adapters.
_SWITCHES = ("training", "_disable_adapters", "_active_adapter", "_adapters_disabled", "active_adapter")

Modes = list[tuple[nn.Module, str, object]]


def modes_of(model: nn.Module) -> Modes:
    return [
        (one, name, vars(one)[name]) for one in model.modules() for name in _SWITCHES if name in vars(one)
    ]


@contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    present = [(module, name, vars(module)[name]) for module, name, _ in modes]
    _set(modes)
    try:
        yield
    finally:
        _set(present)


def _set(modes: Modes) -> None:
    for module, name, value in modes:
        vars(module)[name] = value
