"""The parts of torch that a device written in Python cannot reach through the dispatcher.

Each replacement hands everything that is not the simulator's to the original.
"""

from functools import wraps
from typing import Any

import torch
from torch import UntypedStorage
from torch.nn.parallel import DistributedDataParallel

from accel.simulators import rules
from accel.simulators.card import refuse_numpy
from accel.simulators.npu.checks import refuse_cuda
from accel.simulators.npu.stand_in import pinning
from accel.simulators.npu.stand_in.finder import is_selected
from accel.simulators.npu.stand_in.state import STATE
from accel.simulators.npu.stand_in.tensors import Block, block_of, device_storage
from accel.simulators.npu.stand_in.vendor import npu

_HostGenerator = torch.Generator
# What torch.accelerator would ask of an allocator or a stream.
_ACCELERATOR_FUNCTIONS = (
    "device_count",
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "synchronize",
)


class _DeviceGenerator(_HostGenerator):  # type: ignore[misc, valid-type]
    # A card's generator has one, which seeding resets. It does not affect the draws here.
    _offset = 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("npu", 0)

    def manual_seed(self, seed: int) -> torch.Generator:
        self._offset = 0
        return super().manual_seed(seed)

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> torch.Generator:
        self._offset = offset
        return self


class _GeneratorType(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator) if cls is Generator else super().__instancecheck__(value)


class Generator(_HostGenerator, metaclass=_GeneratorType):  # type: ignore[misc, valid-type]
    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is not Generator:
            return super().__new__(cls, device)  # type: ignore[call-arg]
        if device is not None and torch.device(device).type == "npu":
            generator = _DeviceGenerator("cpu")
            STATE.own_generators[generator._cdata] = generator  # type: ignore[attr-defined]
            return generator
        return _HostGenerator(device)


def _replace(owner: Any, name: str) -> Any:
    """Decorate a function that takes the original first, and put it in the original's place."""

    def decorate(function: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return decorate


def _patch_storages() -> None:
    """torch would ask the device's allocator, and there is none."""

    @_replace(UntypedStorage, "clone")
    def clone(original: Any, storage: UntypedStorage) -> UntypedStorage:
        if storage.device.type != "npu":
            return original(storage)
        return device_storage(Block(original(block_of(storage).host)))

    @_replace(UntypedStorage, "resize_")
    def resize(original: Any, storage: UntypedStorage, size: int) -> UntypedStorage:
        if storage.device.type != "npu":
            return original(storage, size)
        if not hasattr(storage, "_swap_data_ptr_"):
            raise rules.not_simulated(f"With torch {torch.__version__}, resizing a storage")
        block = block_of(storage)
        STATE.check_room(size - block.size)
        original(block.host, size)
        block.recount()
        # Memory can be swapped only with a storage that is empty or of the same size.
        for source in (Block(UntypedStorage()), block):
            storage._swap_data_ptr_(device_storage(source))
        return storage

    @_replace(UntypedStorage, "to")
    def to(original: Any, storage: UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        if torch.device(device).type != "npu":
            return original(
                storage, device=device, non_blocking=non_blocking and storage.device.type != "npu"
            )
        return storage if storage.device.type == "npu" else device_storage(Block(storage.cpu().clone()))


def _patch_data_parallel() -> None:
    @_replace(DistributedDataParallel, "__init__")
    def wrap(original: Any, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if wrapper.device_type == "npu" and (wrapper.find_unused_parameters or wrapper.static_graph):
            pinning.allow_pinned_allocation()

    @_replace(torch.distributed.Logger, "set_runtime_stats_and_log")
    def log_times(original: Any, logger: Any) -> None:
        # It would only warn that it cannot time this device.
        if not is_selected():
            original(logger)

    @_replace(torch.distributed.ProcessGroup, "_has_hooks")
    def has_hooks(original: Any, group: Any) -> bool:
        # Only nccl has any, and torch warns when it asks a group that mixes gloo with a plug-in.
        return not is_selected() and original(group)


def _patch_default_accelerator(answers: dict[str, Any]) -> None:
    """torch takes any registered device for the machine's own, which would mislead runs on other backends."""
    for name, earlier in answers.items():

        @_replace(torch._C, name)
        def accelerator(original: Any, *args: Any, earlier: Any = earlier) -> Any:
            return original(*args) if is_selected() else earlier

    @_replace(torch.accelerator, "set_device_index")
    def set_device(original: Any, device: Any) -> None:
        (npu.set_device if is_selected() else original)(device)

    for name in _ACCELERATOR_FUNCTIONS:

        @_replace(torch.accelerator, name)
        def forward(original: Any, *args: Any, name: str = name, **kwargs: Any) -> Any:
            return (getattr(npu, name) if is_selected() else original)(*args, **kwargs)


def default_accelerator() -> dict[str, Any]:
    """What torch says of the machine's accelerator. Call it before the device is registered."""
    return {name: getattr(torch._C, name)() for name in ("_get_accelerator", "_accelerator_getAccelerator")}


def patch_torch(earlier_accelerator: dict[str, Any]) -> None:
    torch.Generator = Generator  # type: ignore[misc]
    refuse_numpy()
    _patch_storages()
    refuse_cuda()
    if torch.distributed.is_available():
        _patch_data_parallel()
    _patch_default_accelerator(earlier_accelerator)
