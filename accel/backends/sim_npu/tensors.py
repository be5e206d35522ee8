"""Device tensors, and the host memory behind them.

A device tensor is a plain `torch.Tensor` whose storage says "npu:0" and carries a `Block` of host memory.
So views, parameters, `.data` and serialization behave as on a card, and only kernels need to know.
"""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel.backends.sim_npu.card import CARD
from accel.backends.sim_npu.rules import RuleError, broken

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
        CARD.count(size - self.size)
        self.size = size

    def __del__(self, card: Any = CARD) -> None:
        card.count(-self.size)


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
    return _copy_lazy_bits(tensor, view)


def device_view(host: Tensor, storage: UntypedStorage | None = None) -> Tensor:
    """A device tensor over a host tensor's memory. `storage` is given where that is already the card's."""
    check_dtype(host.dtype)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    point(tensor, device_storage(Block(host.untyped_storage())) if storage is None else storage, host)
    return _copy_lazy_bits(host, tensor)


def point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    # The host's kernel for set_ touches only metadata, so it serves any device.
    _SET.redispatch(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _copy_lazy_bits(source: Tensor, target: Tensor) -> Tensor:
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)
    return target


def check_dtype(dtype: torch.dtype) -> None:
    if dtype is torch.float64 or dtype is torch.complex128:
        raise broken(
            "float64",
            f"Ascend cards do not compute in {dtype}. Convert with .float() before the tensor reaches the "
            "device (NumPy arrays are float64 by default), or keep this part on the host.",
        )
    if dtype is torch.bfloat16 and CARD.profile.first_generation:
        raise broken(
            "bf16",
            f"{CARD.profile.device_name} has no bfloat16. Use fp16 unless hw.is_bf16_supported().",
        )


def left_on_host(operator: str, tensor: Tensor) -> RuleError:
    return broken(
        "host-tensor",
        f"Expected all tensors to be on the same device, but {operator} got tensors on npu:0 and one of "
        f"shape {list(tensor.shape)} on {tensor.device}. Create it with device=, or move it with "
        ".to(device); a module's own tensor must be a parameter or a buffer to move with it.",
    )
