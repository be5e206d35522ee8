"""The host's copies of batch tensors that have moved to a device.

Reading a device tensor makes the host wait for all queued work. Lengths and labelled positions are read from
these copies instead.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from accel.torch_internals import is_inside_transform, version, viewed

# Each moved tensor, with its values and its version counter at the time of the move.
_copies = WeakIdKeyDictionary()


def remember(moved: Tensor, original: Tensor) -> None:
    """Keep the values of `original` for as long as `moved`, its copy on a device, lives."""
    # Masks, labels and ids have one or two dimensions. An inference tensor has no counter to show a write.
    if original.dim() in (1, 2) and not original.requires_grad and not moved.is_inference():
        _copies[moved] = original.clone(memory_format=torch.contiguous_format), version(moved)


def host_copy(tensor: Tensor) -> Tensor | None:
    """The values of `tensor` on the host, or None if reading them would wait for a device.

    Args:
        tensor: A host tensor, which is returned as it is, or a device tensor. The values of a device tensor
            are known if an engine or its loader moved it, or it is a view of such a tensor, and nothing has
            written to it since. Do not write to the result.

    Example:
        ```python
        labels_on_host = host_copy(batch["labels"][:, 1:])
        ```
    """
    if torch.compiler.is_compiling() or is_inside_transform(tensor):
        return None
    if tensor.is_cpu:
        return tensor if type(tensor) is Tensor else None
    moved = tensor if (base := viewed(tensor)) is None else base
    values, version_at_move = _copies.get(moved, (None, None))
    if values is None or version_at_move != version(moved) or not moved.is_contiguous():
        return None
    if (values.dtype, values.shape) != (tensor.dtype, moved.shape):
        return None
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - moved.storage_offset())
