"""What attention may see, said once and rendered in any format."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from accel.errors import MaskError, suggest
from accel.host_copies import host_copy

FORMATS = ("bool-keep", "bool-hide", "additive")

# Additive masks commonly write "hidden" as -10000, which bf16 rounds to this.
_HIDDEN_AT_OR_BELOW = -9984.0


@dataclass(frozen=True, eq=False)
class Mask:
    """What attention may see. Build one with `causal`, `padding`, `documents` or `from_tensor`.

    `a & b` shows only what both show. Build a mask once for a forward pass, and give it to every layer.

    Args:
        is_causal: Whether each query sees only the keys up to its own. `Mask()` hides nothing.

    Example:
        ```python
        mask = accel.Mask.causal() & accel.Mask.padding(batch["attention_mask"])
        out = hw.attention(q, k, v, mask)
        ```
    """

    is_causal: bool = False
    _keeps: tuple[Tensor, ...] = ()
    _documents: tuple[Tensor, ...] = ()
    _biases: tuple[Tensor, ...] = ()
    # Every layer of a model asks for the same rendering.
    _rendered: dict[tuple[int, int, torch.device], Tensor] = field(default_factory=dict, repr=False)
    # The host's copies of the tensors given to `padding` and `documents`, where it has them.
    _host_paddings: tuple[Tensor, ...] = ()
    _host_documents: tuple[Tensor, ...] = ()

    @classmethod
    def causal(cls) -> Mask:
        """Each query sees the keys up to its own. Fewer queries than keys align to the last key."""
        return cls(is_causal=True)

    @classmethod
    def padding(cls, keep: Tensor) -> Mask:
        """`keep` is [B, S], nonzero for real tokens. No query sees a padded key."""
        known = _known(_batch_by_length(keep, "padding"))
        if keep.is_floating_point() and bool(((known[0] if known else keep) < 0).any()):
            raise MaskError(
                "Mask.padding takes nonzero for real tokens, and this tensor has the negative values of an "
                "additive mask. Use Mask.from_tensor(t, 'additive')."
            )
        return cls(_keeps=((keep != 0)[:, None, None, :],), _host_paddings=known)

    @classmethod
    def documents(cls, ids: Tensor) -> Mask:
        """`ids` is [B, S] document numbers. A query sees only the keys of its own document."""
        return cls(_documents=(_batch_by_length(ids, "documents").clone(),), _host_documents=_known(ids))

    @classmethod
    def from_tensor(cls, tensor: Tensor, format: str) -> Mask:
        """Read a [K], [Q, K], [B, K], [B, Q, K] or [B, heads, Q, K] tensor; sizes of 1 broadcast."""
        if format not in FORMATS:
            raise MaskError(
                f"Unknown mask format {format!r}.{suggest(str(format), FORMATS)} "
                f"Use one of {', '.join(FORMATS)}."
            )
        if not isinstance(tensor, Tensor) or not 1 <= tensor.dim() <= 4:
            raise MaskError(f"A mask is a tensor of 1 to 4 dimensions, not {_describe(tensor)}.")
        if format != "additive":
            if tensor.dtype != torch.bool and bool(((tensor != 0) & (tensor != 1)).any()):
                raise MaskError(
                    f"A {format} mask holds only 0 and 1, and this one holds other values. "
                    "If it is added to the scores, pass 'additive'."
                )
            return cls(_keeps=(tensor != 0 if format == "bool-keep" else tensor == 0,))
        if not tensor.is_floating_point():
            raise MaskError(
                f"An additive mask holds floats, not {tensor.dtype}. Pass 'bool-keep' or 'bool-hide'."
            )
        if not bool((tensor < torch.inf).all()):
            raise MaskError(
                "This additive mask holds NaN or +inf; `(1 - keep) * -inf` gives NaN for every real token. "
                "Build it with masked_fill, or pass `keep` as 'bool-keep'."
            )
        keep = tensor > _HIDDEN_AT_OR_BELOW
        bias = tensor.masked_fill(~keep, 0)
        # A yes-or-no mask can take the kernels that accept only booleans.
        is_bias = bias.requires_grad or bool((bias != 0).any())
        return cls(_keeps=(keep,), _biases=(bias,) if is_bias else ())

    def __and__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        return Mask(
            self.is_causal or other.is_causal,
            self._keeps + other._keeps,
            self._documents + other._documents,
            self._biases + other._biases,
            _host_paddings=self._host_paddings + other._host_paddings,
            _host_documents=self._host_documents + other._host_documents,
        )

    @property
    def needs_tensor(self) -> bool:
        """False for a plain causal mask and for none, which kernels take as a flag."""
        return bool(self._keeps or self._documents)

    @property
    def has_bias(self) -> bool:
        """Whether it shifts scores, beyond hiding them."""
        return bool(self._biases)

    @property
    def _is_on_host(self) -> bool:
        """Whether `_host_values` describes all that it hides, apart from the future."""
        return (len(self._keeps), len(self._documents)) == (
            len(self._host_paddings),
            len(self._host_documents),
        )

    def _host_values(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        return self._host_paddings, self._host_documents

    def _is_by_token(self, k_len: int) -> bool:
        """Whether it is made of padding and documents over so many keys, and of nothing larger."""
        return (
            self.needs_tensor
            and not self.has_bias
            and all(keep.shape[1:] == (1, 1, k_len) for keep in self._keeps)
            and all(ids.shape[1] == k_len for ids in self._documents)
        )

    def _for_queries(self, places: slice, keys: int) -> Mask:
        """What the queries at these places see of the first `keys`. Only for a mask that is by token."""
        same = [ids[:, None, places, None] == ids[:, None, None, :keys] for ids in self._documents]
        return Mask(self.is_causal, (*(keep[..., :keys] for keep in self._keeps), *same))

    def check_fits(self, batch: int, heads: int, q_len: int, k_len: int) -> None:
        """Raise unless the mask applies to attention of this shape in exactly one way."""
        for keep in self._keeps:
            if keep.dim() == 2 and 1 < keep.shape[0] == batch == q_len:
                raise MaskError(
                    f"A mask of shape {list(keep.shape)} could be [batch, keys] or [queries, keys] here. "
                    "Use Mask.padding(t) for the first, or pass t[None] for the second."
                )
        shapes = [_as_4d(keep, q_len, k_len).shape[:2] for keep in self._keeps]
        for mask_batch, mask_heads in [*shapes, *((len(ids), 1) for ids in self._documents)]:
            if mask_batch not in (1, batch) or mask_heads not in (1, heads):
                raise MaskError(
                    f"The mask is for {mask_batch} rows and {mask_heads} heads, and the queries have "
                    f"{batch} and {heads}. Build the mask from the same batch."
                )

    def keep(self, q_len: int, k_len: int, device: torch.device) -> Tensor:
        """Booleans that broadcast to [B, heads, Q, K], True where a query may see a key."""
        key = (q_len, k_len, device)
        if key not in self._rendered:
            parts = [_as_4d(keep, q_len, k_len).to(device) for keep in self._keeps]
            parts += [_same_document(ids.to(device), q_len, k_len) for ids in self._documents]
            if self.is_causal or not parts:
                square = torch.ones(1, 1, q_len, k_len, dtype=torch.bool, device=device)
                parts.append(square.tril(k_len - q_len) if self.is_causal else square)
            _check_broadcast(parts)
            self._rendered[key] = reduce(torch.logical_and, parts)
        return self._rendered[key]

    def bias(self, q_len: int, k_len: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """What is added to the scores that may be seen; broadcasts to [B, heads, Q, K]."""
        total = torch.zeros(1, 1, 1, 1, device=device)
        for bias in self._biases:
            total = total + _as_4d(bias, q_len, k_len).float().to(device)
        limits = torch.finfo(dtype)
        return (total.clamp(limits.min, limits.max) if dtype.itemsize < 4 else total).to(dtype)

    def render(self, format: str, q_len: int, k_len: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A dense [B or 1, heads or 1, Q, K] tensor. `dtype` applies to the additive format."""
        keep = self.keep(q_len, k_len, device)
        keep = keep.expand(*keep.shape[:2], q_len, k_len)
        if format == "additive":
            # Finite, so that foreign code's softmax over a fully hidden row gives no NaN.
            return torch.where(keep, self.bias(q_len, k_len, device, dtype), torch.finfo(dtype).min)
        if self.has_bias:
            raise MaskError(
                f"This mask shifts scores by a bias, which the {format} format cannot hold. "
                "Pass it to hw.attention, which takes a path that can."
            )
        return keep.clone() if format == "bool-keep" else ~keep


def _known(tensor: Tensor) -> tuple[Tensor, ...]:
    values = host_copy(tensor)
    # The caller may write to a host tensor later.
    return () if values is None else (values.clone() if values is tensor else values,)


def _describe(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _batch_by_length(tensor: Tensor, constructor: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dim() != 2:
        raise MaskError(f"Mask.{constructor} takes a [batch, length] tensor, not {_describe(tensor)}.")
    return tensor


def _as_4d(tensor: Tensor, q_len: int, k_len: int) -> Tensor:
    if tensor.dim() == 2 and len(tensor) != q_len:
        shaped = tensor[:, None, None, :]
    elif tensor.dim() == 3:
        shaped = tensor[:, None]
    else:
        shaped = tensor[(None,) * (4 - tensor.dim())]
    if shaped.shape[2] not in (1, q_len) or shaped.shape[3] not in (1, k_len):
        raise MaskError(
            f"A mask of shape {list(tensor.shape)} does not fit {q_len} queries and {k_len} keys. "
            "Its last dimension covers every key, cached ones included."
        )
    return shaped


def _same_document(ids: Tensor, q_len: int, k_len: int) -> Tensor:
    if ids.shape[1] != k_len or q_len > k_len:
        raise MaskError(
            f"Document numbers of shape {list(ids.shape)} do not fit {q_len} queries and {k_len} keys. "
            "Give one number for every key."
        )
    return ids[:, None, k_len - q_len :, None] == ids[:, None, None, :]


def _check_broadcast(parts: list[Tensor]) -> None:
    for dim, what in enumerate(("rows", "heads")):
        sizes = sorted({part.shape[dim] for part in parts} - {1})
        if len(sizes) > 1:
            raise MaskError(f"Masks for {sizes[0]} and {sizes[1]} {what} cannot be combined.")
