"""What a script sees in torch.cuda."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from accel.backends.base import Accelerator
from accel.backends.redirect.devices import Target, tensor_types
from accel.backends.redirect.patches import Patches
from accel.backends.reporting import format_bytes
from accel.errors import BackendError


def redirect_cuda_module(patches: Patches, target: Target) -> None:
    hw = target.hw
    replacements = {**_devices(target), **_memory(target), **_random(target), **_streams(patches, target)}

    def refuse_graphs(*args: Any, **options: Any) -> None:
        raise BackendError(f"CUDA graphs cannot be redirected to {hw.name}. Call the model directly.")

    replacements |= dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables"), refuse_graphs)
    patches.overlay(torch.cuda, {**replacements, **tensor_types(target)})
    for module in (torch.cuda.random, torch.cuda.memory):
        patches.overlay(module, replacements)
    markers = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _nothing)
    patches.overlay(torch.cuda.nvtx, {**markers, "range": contextmanager(_empty_block)})


def _nothing(*args: Any, **options: Any) -> None:
    """For calls that only tune or annotate a GPU."""


def _empty_block(*args: Any, **options: Any) -> Iterator[None]:
    yield


@contextmanager
def _on(target: Target, device: object) -> Iterator[None]:
    before = target.current
    target.select(device)
    try:
        yield
    finally:
        target.select(before)


def _per_device(target: Target, function: Callable[[], Any]) -> Callable[..., Any]:
    def call(device: object = None) -> Any:
        with _on(target, device):
            return function()

    return call


def _generation(hw: Accelerator) -> tuple[int, int]:
    """Scripts read the compute capability to choose between bf16 and fp16."""
    return (8, 0) if hw.capabilities.native_bf16 else (7, 0)


def _devices(target: Target) -> dict[str, Any]:
    hw = target.hw

    def properties() -> SimpleNamespace:
        major, minor = _generation(hw)
        return SimpleNamespace(
            name=hw.capabilities.hardware, total_memory=hw.total_memory(), major=major, minor=minor
        )

    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": _nothing,
        "device_count": target.count,
        "current_device": lambda: target.current,
        "set_device": target.select,
        "device": lambda device: _on(target, device),
        "device_of": lambda tensor: _on(target, tensor.device),
        "synchronize": _per_device(target, hw.synchronize),
        "get_device_name": lambda device=None: hw.capabilities.hardware,
        "get_device_capability": lambda device=None: _generation(hw),
        "get_device_properties": _per_device(target, properties),
        "is_bf16_supported": lambda including_emulation=True: (
            hw.is_bf16_supported() if including_emulation else hw.capabilities.native_bf16
        ),
        "is_tf32_supported": lambda: hw.capabilities.tf32,
    }


def _memory(target: Target) -> dict[str, Any]:
    hw = target.hw

    def stats() -> dict[str, int]:
        figures = {"current": hw.memory_allocated(), "peak": hw.max_memory_allocated()}
        kinds = ("allocated", "reserved", "active")
        return {f"{kind}_bytes.all.{when}": count for kind in kinds for when, count in figures.items()}

    def summary(device: object = None, abbreviated: bool = False) -> str:
        with _on(target, device):
            now, peak = format_bytes(hw.memory_allocated()), format_bytes(hw.max_memory_allocated())
            return f"{hw.current_device_name()}: {now} in use, peak {peak}"

    readers = {
        "memory_allocated": hw.memory_allocated,
        "memory_reserved": hw.memory_allocated,
        "max_memory_allocated": hw.max_memory_allocated,
        "max_memory_reserved": hw.max_memory_allocated,
        "reset_peak_memory_stats": hw.reset_peak_memory,
        "reset_max_memory_allocated": hw.reset_peak_memory,
        "mem_get_info": lambda: (hw.total_memory() - hw.memory_allocated(), hw.total_memory()),
        "memory_stats": stats,
    }
    return {
        **{name: _per_device(target, function) for name, function in readers.items()},
        "memory_summary": summary,
        "empty_cache": hw.empty_cache,
        "ipc_collect": _nothing,
    }


def _random(target: Target) -> dict[str, Any]:
    hw = target.hw
    get_state = _per_device(target, hw.get_rng_state)

    def set_state(new_state: torch.Tensor, device: object = None) -> None:
        with _on(target, device):
            hw.set_rng_state(new_state)

    def set_all_states(new_states: list[torch.Tensor]) -> None:
        for index, state in enumerate(new_states):
            set_state(state, index)

    def seed_all(seed: int) -> None:
        # The vendor's own selects no device, so it also works in a DataLoader's forked worker.
        getattr(getattr(torch, hw.device_type, None), "manual_seed_all", hw.seed_device)(seed)

    return {
        "manual_seed": hw.seed_device,
        "manual_seed_all": seed_all,
        "get_rng_state": get_state,
        "set_rng_state": set_state,
        "get_rng_state_all": lambda: [get_state(index) for index in range(target.count())],
        "set_rng_state_all": set_all_states,
    }


def _streams(patches: Patches, target: Target) -> dict[str, Any]:
    """All work goes to the device's one default stream, which keeps every order a script can ask for."""
    hw = target.hw

    class Event:
        def __init__(self, enable_timing: bool = False, *args: Any, **options: Any) -> None:
            patches.uses["torch.cuda.Event"] += 1
            self.enable_timing, self.seconds = enable_timing, 0.0

        def record(self, stream: object = None) -> None:
            if self.enable_timing:
                hw.synchronize()
                self.seconds = time.perf_counter()

        def elapsed_time(self, end_event: "Event") -> float:
            if not (self.seconds and end_event.seconds):
                raise RuntimeError("Both events must be made with enable_timing=True and recorded.")
            return (end_event.seconds - self.seconds) * 1000

        def synchronize(self) -> None:
            hw.synchronize()

        def query(self) -> bool:
            hw.synchronize()
            return True

        wait = _nothing

    class Stream:
        def __init__(self, device: object = None, *args: Any, **options: Any) -> None:
            patches.uses["torch.cuda.Stream"] += 1
            self.device = target.device(device)

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record()
            return event

        def __enter__(self) -> "Stream":
            return self

        synchronize, query = Event.synchronize, Event.query
        wait_event = wait_stream = __exit__ = _nothing

    return {
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: nullcontext(),
        "set_stream": _nothing,
        "current_stream": lambda device=None: Stream(device),
        "default_stream": lambda device=None: Stream(device),
        "is_current_stream_capturing": lambda: False,
    }
