"""Packed attention through the two kernels that torch itself uses for rows of several lengths."""

import torch
from torch import Tensor

from accel.backends.attention_routes import outside_graphs
from accel.backends.packing import Lengths

# Widths and strides are multiples of this many elements, because the kernels read 16 bytes at once.
_ALIGNMENT = 8
# Above it, flash attention has no backward pass on some cards.
_WIDEST_FLASH_HEAD = 192
# Each sequence takes one place along an axis of the launch grid.
_MOST_SEQUENCES = 65535
_NO_MASK, _TOP_LEFT_CAUSAL = 0, 1


def variable_length_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    key_lengths: Lengths,
    causal: bool,
    scale: float,
    dropout: float,
    has_flash: bool,
) -> Tensor:
    """`NotImplemented` for inputs that neither kernel takes.

    torch's public `varlen_attn` calls the first kernel, but has no dropout, and older releases lack it.
    """
    if q.dtype == torch.float64 or q.shape[2] % _ALIGNMENT or v.shape[2] % _ALIGNMENT or dropout >= 1:
        return NotImplemented
    if len(lengths.offsets) > _MOST_SEQUENCES or not q.dtype == k.dtype == v.dtype:
        return NotImplemented
    bounds = lengths.offsets, key_lengths.offsets, lengths.longest, key_lengths.longest
    if has_flash and q.dtype.itemsize == 2 and q.shape[2] == v.shape[2] <= _WIDEST_FLASH_HEAD:
        parts = map(_aligned, (q, k, v))
        return torch.ops.aten._flash_attention_forward(*parts, *bounds, dropout, causal, False, scale=scale)[
            0
        ]
    # With packed rows, this kernel's two passes work out the dropout's random offset from different sizes.
    if dropout or (q.dtype == torch.bfloat16 and not has_flash):
        return NotImplemented
    if q.shape[1] != k.shape[1]:
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
    q, k, v = (_aligned(part)[None] for part in (q, k, v))
    kind = _TOP_LEFT_CAUSAL if causal else _NO_MASK
    # The compiler cannot trace this kernel's backward pass: torch's meta function has the wrong signature.
    return outside_graphs(_efficient)(q, k, v, bounds, kind, scale).squeeze(0)


def _efficient(
    q: Tensor, k: Tensor, v: Tensor, bounds: tuple[Tensor, Tensor, int, int], kind: int, scale: float
) -> Tensor:
    return torch.ops.aten._efficient_attention_forward(q, k, v, None, *bounds, 0.0, kind, True, scale=scale)[
        0
    ]


def _aligned(tensor: Tensor) -> Tensor:
    # The compiler cannot read an offset, and arranges the memory by itself.
    offset = 0 if torch.compiler.is_compiling() else tensor.storage_offset()
    if tensor.stride(2) == 1 and not any(step % _ALIGNMENT for step in (offset, *tensor.stride()[:2])):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
