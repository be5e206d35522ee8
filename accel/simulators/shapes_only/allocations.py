"""Tells the observer of each storage that the vendor's allocator makes or resizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from accel.simulators.card import CARD
from accel.simulators.operators import base_name, registered
from accel.simulators.shapes_only.observer import Observer
from accel.simulators.shapes_only.wrapping import untraced, wrap
from accel.simulators.vendor_driver import VendorDriver

_ALLOCATING = ("empty", "empty_strided", "empty_like", "resize_", "resize_as_")


def install(driver: VendorDriver, observer: Observer) -> None:
    def allocate(vendors: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        tensor = vendors(*args, **kwargs)
        if tensor.device.type == CARD.device_type:
            observer.allocated(tensor.untyped_storage())
        return tensor

    for qualified in registered(driver.key):
        if qualified.startswith("aten::") and base_name(qualified) in _ALLOCATING:
            wrap(driver, qualified, allocate)

    resize = UntypedStorage.resize_

    # FSDP frees gathered weights, and brings them back, in this way.
    @untraced
    def resize_storage(storage: UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        if storage.device.type == CARD.device_type:
            observer.allocated(storage)
        return result

    torch.UntypedStorage.resize_ = resize_storage  # type: ignore[method-assign, assignment]
