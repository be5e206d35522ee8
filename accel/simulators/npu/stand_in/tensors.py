"""Device tensors, and the host memory behind them.

A device tensor is a plain `torch.Tensor` whose storage says "npu:0" and carries a `Block` of host memory.
So views, parameters, `.data` and serialization behave as on a card, and only kernels need to know.
"""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel.simulators.card import CARD
from accel.simulators.npu.stand_in.state import STATE
from accel.simulators.operators import copy_lazy_bits
from accel.simulators.profiles import device_count
from accel.simulators.rules import broken

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_HOST = torch.device("cpu")


class Block:
    """Host memory that counts as the card's for as long as a device storage refers to it."""

    def __init__(self, host: UntypedStorage) -> None:
        self.host = host
        self.size = 0
        self.recount()

    def recount(self) -> None:
        size = self.host.nbytes()
        STATE.count(size - self.size)
        self.size = size

    def __del__(self, state: Any = STATE) -> None:
        state.count(-self.size)


def block_of(storage: UntypedStorage) -> Block:
    return storage._block  # type: ignore[attr-defined]


def host_storage(storage: UntypedStorage) -> UntypedStorage:
    if hasattr(storage, "_block"):
        return block_of(storage).host
    # torch's file writer borrows a storage's memory by its address.
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _HOST, storage.nbytes())  # type: ignore[return-value]


def device_storage(block: Block) -> UntypedStorage:
    host = block.host
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device("npu", 0), host.nbytes()
    )
    storage._block = block  # type: ignore[attr-defined]
    return storage  # type: ignore[return-value]


def on_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu"


def host_view(tensor: Tensor) -> Tensor:
    """A host tensor over the same memory as a device tensor."""
    view = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    host = host_storage(tensor.untyped_storage())
    _SET.redispatch(CPU_KERNEL, view, host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy_lazy_bits(tensor, view)


def device_view(host: Tensor, storage: UntypedStorage | None = None) -> Tensor:
    """A device tensor over a host tensor's memory. `storage` is given where that is already the card's."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    point(tensor, device_storage(Block(host.untyped_storage())) if storage is None else storage, host)
    return copy_lazy_bits(host, tensor)


def point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    # The host's kernel for set_ touches only metadata, so it serves any device.
    _SET.redispatch(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def check_index(index: int) -> None:
    if not 0 <= index < device_count():
        raise broken(
            "other-device", f"There is no npu:{index}: this process sees {device_count()}, numbered from 0."
        )
    CARD.check_index(index)
