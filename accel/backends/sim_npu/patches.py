"""The parts of torch that a device written in Python cannot reach through the dispatcher.

Each replacement hands everything that is not the simulator's to the original.
"""

from functools import wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parallel import DistributedDataParallel

from accel.backends.autoload import simulator_is_selected
from accel.backends.sim_npu import pinning, rules
from accel.backends.sim_npu.card import CARD
from accel.backends.sim_npu.tensors import Block, block_of, device_storage, on_device
from accel.backends.sim_npu.vendor import npu

_HostGenerator = torch.Generator
# What torch.accelerator would ask of an allocator or a stream.
_ACCELERATOR_FUNCTIONS = (
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "synchronize",
)


class _DeviceGenerator(_HostGenerator):  # type: ignore[misc, valid-type]
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("npu", 0)


class _GeneratorType(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator) if cls is Generator else super().__instancecheck__(value)


class Generator(_HostGenerator, metaclass=_GeneratorType):  # type: ignore[misc, valid-type]
    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is not Generator:
            return super().__new__(cls, device)  # type: ignore[call-arg]
        if device is not None and torch.device(device).type == "npu":
            generator = _DeviceGenerator("cpu")
            CARD.own_generators[generator._cdata] = generator  # type: ignore[attr-defined]
            return generator
        return _HostGenerator(device)


def _replace(owner: Any, name: str) -> Any:
    """Decorate a function that takes the original first, and put it in the original's place."""

    def decorate(function: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return decorate


def _patch_tensors() -> None:
    @_replace(Tensor, "numpy")
    def numpy(original: Any, tensor: Tensor, *, force: bool = False) -> Any:
        if not force and on_device(tensor):
            raise rules.broken(
                "numpy",
                "can't convert npu:0 device type tensor to numpy. Copy it to the host first: .cpu().numpy().",
                rules.NumpyError,
            )
        return original(tensor, force=force)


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
        CARD.check_room(size - block.size)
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


def _patch_other_devices() -> None:
    @_replace(torch.cuda, "_lazy_init")
    def start_cuda(original: Any) -> None:
        raise rules.broken(
            "cuda",
            "An Ascend machine has no CUDA, nor has a process that loaded the simulator. Use .to(hw.device) "
            "and the methods of hw = accel.get_accelerator(), or call accel.redirect_cuda() first.",
            rules.CudaError,
        )


def _patch_data_parallel() -> None:
    @_replace(DistributedDataParallel, "__init__")
    def wrap(original: Any, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if wrapper.device_type == "npu" and (wrapper.find_unused_parameters or wrapper.static_graph):
            pinning.allow_pinned_allocation()

    @_replace(torch.distributed.Logger, "set_runtime_stats_and_log")
    def log_times(original: Any, logger: Any) -> None:
        # It would only warn that it cannot time this device.
        if not simulator_is_selected():
            original(logger)

    @_replace(torch.distributed.ProcessGroup, "_has_hooks")
    def has_hooks(original: Any, group: Any) -> bool:
        # Only nccl has any, and torch warns when it asks a group that mixes gloo with a plug-in.
        return not simulator_is_selected() and original(group)


def _patch_default_accelerator(answers: dict[str, Any]) -> None:
    """torch takes any registered device for the machine's own, which would mislead runs on other backends."""
    for name, earlier in answers.items():

        @_replace(torch._C, name)
        def accelerator(original: Any, *args: Any, earlier: Any = earlier) -> Any:
            return original(*args) if simulator_is_selected() else earlier

    for name in _ACCELERATOR_FUNCTIONS:

        @_replace(torch.accelerator, name)
        def forward(original: Any, *args: Any, name: str = name, **kwargs: Any) -> Any:
            return (getattr(npu, name) if simulator_is_selected() else original)(*args, **kwargs)


def default_accelerator() -> dict[str, Any]:
    """What torch says of the machine's accelerator. Call it before the device is registered."""
    return {name: getattr(torch._C, name)() for name in ("_get_accelerator", "_accelerator_getAccelerator")}


def patch_torch(earlier_accelerator: dict[str, Any]) -> None:
    torch.Generator = Generator  # type: ignore[misc]
    _patch_tensors()
    _patch_storages()
    _patch_other_devices()
    if torch.distributed.is_available():
        _patch_data_parallel()
    _patch_default_accelerator(earlier_accelerator)
