"""Attention through `npu_fusion_attention`, whose masks are True where a key is hidden."""

from typing import Any

import torch
from torch import Tensor

from accel.backends.attention import keep_and_blind
from accel.backends.packing import Lengths
from accel.backends.transfers import upload
from accel.masks import Mask

_DENSE, _TOP_LEFT_CAUSAL, _BOTTOM_RIGHT_CAUSAL = 0, 2, 3
# The causal modes take one mask of this size, whatever the length.
_CAUSAL_MASK_SIZE = 2048
_MAX_HEADS, _MAX_HEAD_WIDTH = 256, 768
# In the TND layout. The manual gives both 1K and 2K for the sequences.
_MAX_SEQUENCES, _MAX_TOKENS = 1024, 2**20


class FusedAttention:
    def __init__(self, vendor: Any) -> None:
        self._vendor = vendor
        self._causal_masks: dict[torch.device, Tensor] = {}

    @staticmethod
    def takes(q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float) -> bool:
        """Whether the kernel's documented limits allow these inputs."""
        return (
            not mask.has_bias
            and dropout < 1
            and k.shape == v.shape
            and len(q) == len(k)
            and q.shape[1] <= _MAX_HEADS
            and q.shape[3] <= _MAX_HEAD_WIDTH
            and q.numel() > 0
            and k.numel() > 0
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
        if torch.is_autocast_enabled("npu"):
            # Autocast does not know the vendor's own operators.
            q, k, v = (part.to(torch.get_autocast_dtype("npu")) for part in (q, k, v))
        q_len, k_len = q.shape[2], k.shape[2]
        hidden, blind, mode = None, None, _DENSE
        if mask.needs_tensor or (mask.is_causal and q_len > k_len):
            keep, blind = keep_and_blind(mask, q, k)
            # The kernel broadcasts over heads, or over both rows and heads, and over nothing else.
            rows = len(q) if keep.shape[1] > 1 else len(keep)
            hidden = (~keep).expand(rows, keep.shape[1], q_len, k_len).contiguous()
        elif mask.is_causal:
            hidden = self._causal_mask(q.device)
            mode = _TOP_LEFT_CAUSAL if q_len == k_len else _BOTTOM_RIGHT_CAUSAL
        out = self._vendor.npu_fusion_attention(
            q,
            k,
            v,
            q.shape[1],
            "BNSD",
            atten_mask=hidden,
            scale=scale,
            keep_prob=1 - dropout,
            sparse_mode=mode,
        )[0]
        return out if blind is None else out.masked_fill(blind, 0)

    def packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        key_lengths: Lengths,
        causal: bool,
        scale: float,
        dropout: float,
    ) -> Tensor:
        """In the TND layout, or `NotImplemented` outside the kernel's documented limits."""
        fits = (
            dropout < 1
            and k.shape == v.shape
            and q.dtype == k.dtype == v.dtype
            and q.shape[1] <= _MAX_HEADS
            and q.shape[2] <= _MAX_HEAD_WIDTH
            and len(lengths.each) <= _MAX_SEQUENCES
            and max(len(q), len(k)) <= _MAX_TOKENS
        )
        if not fits:
            return NotImplemented
        return self._vendor.npu_fusion_attention(
            q,
            k,
            v,
            q.shape[1],
            "TND",
            atten_mask=self._causal_mask(q.device) if causal else None,
            scale=scale,
            keep_prob=1 - dropout,
            actual_seq_qlen=lengths.ends,
            actual_seq_kvlen=key_lengths.ends,
            sparse_mode=_BOTTOM_RIGHT_CAUSAL if causal else _DENSE,
        )[0]

    def _causal_mask(self, device: torch.device) -> Tensor:
        if device not in self._causal_masks:
            # A tensor first made while generating could not be saved for a later backward pass.
            with torch.inference_mode(False):
                square = torch.ones(_CAUSAL_MASK_SIZE, _CAUSAL_MASK_SIZE, dtype=torch.bool, device="cpu")
                self._causal_masks[device] = upload(square.triu(1), device)
        return self._causal_masks[device]
