"""Lets one rank stand for all where it would start the others, wait for them or write whole weights."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from accel.backends import network
from accel.parallel import scratch_files, world
from accel.plan import machine


def stand_alone(host_memory: int) -> None:
    # Their modules are patched, since a run for real has no use for a switch in any of them.
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (network, "exchange", _same_everywhere),
        (world, "exchange", _same_everywhere),
        (scratch_files, "build_in_files", lambda builder: builder()),
        (machine, "host_memory", lambda: host_memory),
        (import_module("torch.multiprocessing.spawn"), "start_processes", _run_the_first),
        (import_module("torch.multiprocessing"), "start_processes", _run_the_first),
    ]
    for module, name, replacement in patches:
        setattr(module, name, replacement)


def _same_everywhere(store: Any, topic: str, rank: int, size: int, value: Any) -> list[Any]:
    return [value] * size


def _run_the_first(fn: Callable[..., object], args: Any = (), *others: Any, **options: Any) -> None:
    fn(0, *args)
