"""The first-use checks of a backend's attention kernels."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from accel.backends.kernel_checks import Trial, compare, noise
from accel.backends.packing import Lengths
from accel.masks import Mask

if TYPE_CHECKING:
    from accel.backends.base import Accelerator

_HEADS, _KEY_HEADS, _WIDTH, _SCALE = 4, 2, 32, 0.25
_LENGTHS, _KEY_LENGTHS = (11, 2, 19), (7, 4, 21)
_TOKENS = sum(_LENGTHS)


def _inputs() -> list[Tensor]:
    return [
        noise(_TOKENS, heads, _WIDTH, seed=seed) for seed, heads in enumerate((_HEADS, *[_KEY_HEADS] * 2), 1)
    ]


def _formula(q: Tensor, k: Tensor, v: Tensor, sees: Tensor) -> Tensor:
    q, k, v = (part.repeat_interleave(_HEADS // part.shape[1], 1).transpose(0, 1) for part in (q, k, v))
    return ((q @ k.mT * _SCALE).masked_fill(~sees, -torch.inf).softmax(-1) @ v).transpose(0, 1)


def _attention(hw: "Accelerator", device: torch.device, dtype: torch.dtype) -> None:
    def attend(*qkv: Tensor, mask: Mask) -> Tensor:
        q, k, v = (part.transpose(0, 1)[None] for part in qkv)
        return hw._attend(q, k, v, mask, _SCALE, 0.0)[0].transpose(0, 1)

    places = torch.arange(_TOKENS)
    real = (places < _TOKENS - 5)[None]
    for mask, sees in ((Mask.causal(), places <= places[:, None]), (Mask.padding(real.to(device)), real)):
        compare(partial(attend, mask=mask), partial(_formula, sees=sees), _inputs(), device, dtype)


def _packed_attention(hw: "Accelerator", device: torch.device, dtype: torch.dtype) -> None:
    def sequence_of_each(lengths: tuple[int, ...]) -> Tensor:
        return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))

    for causal, keys in ((True, _LENGTHS), (False, _KEY_LENGTHS)):
        sees = sequence_of_each(_LENGTHS)[:, None] == sequence_of_each(keys)
        attend = partial(
            hw._attend_packed,
            lengths=Lengths(_LENGTHS, device),
            key_lengths=Lengths(keys, device),
            causal=causal,
            scale=_SCALE,
            dropout=0.0,
        )
        compare(attend, partial(_formula, sees=sees.tril() if causal else sees), _inputs(), device, dtype)


ATTENTION_TRIALS: dict[str, Trial] = {"attention": _attention, "packed_attention": _packed_attention}
