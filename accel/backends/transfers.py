"""Copying from the host to a device without making the host wait."""

import torch
from numpy.typing import NDArray
from torch import Tensor

from accel.backends.selection import accelerator_for

# A smaller copy takes less time than a switch of streams.
_WORTH_A_STREAM = 2**20
_copy_streams: dict[torch.device, torch.Stream] = {}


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
    if not tensor.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return tensor.to(device)
    hw = accelerator_for(device)
    if not hw.capabilities.pinned_memory or device.type == "meta":
        return tensor.to(device)
    pinned = tensor.contiguous().pin_memory()
    streams = hw._stream_module() if pinned.nbytes >= _WORTH_A_STREAM else None
    if streams is None:
        return pinned.to(device, non_blocking=True)
    # The host runs ahead of the device, so on a stream of its own the copy overlaps the previous step.
    current = streams.current_stream(device)
    if current.device not in _copy_streams:
        _copy_streams[current.device] = streams.Stream(device)
    with streams.stream(_copy_streams[current.device]):
        moved = pinned.to(device, non_blocking=True)
    current.wait_stream(_copy_streams[current.device])
    moved.record_stream(current)
    return moved
