"""Copying from the host to a device without making the host wait."""

import torch
from numpy.typing import NDArray
from torch import Tensor

from accel.backends.selection import accelerator_for


def upload(values: Tensor | NDArray, device: torch.device) -> Tensor:
    """`values` on `device`. A plain `.to(device)` would first wait for the device to finish its queue.

    Args:
        values: A tensor or an array on the host.
        device: Where they are needed.

    Example:
        ```python
        labelled = upload((labels_on_host != -100).flatten().nonzero()[:, 0], hidden.device)
        ```
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if tensor.is_cpu and device.type != "cpu" and accelerator_for(device).capabilities.pinned_memory:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
