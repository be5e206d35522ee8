"""Checks of masks, and of attention and its gradients against the formula in float64."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import DTYPES, Accelerator
from accel.masks import Mask
from accel.testing.conformance.check import (
    TOLERANCE,
    Check,
    expect,
    expect_close,
    expect_same_function,
    noise,
    require_dtype,
)

# A head width that the vendors' fused kernels take, and a length that is no multiple of their tiles.
_ROWS, _HEADS, _KEYS, _WIDTH = 2, 4, 21, 32


def known_answers(hw: Accelerator) -> None:
    """One query, four keys with equal scores, and values 1, 3, 10 and 20."""

    def given(values: list[float] | list[bool], format: str) -> Mask:
        return Mask.from_tensor(torch.tensor(values, device=hw.device), format)

    cases = {
        "additive": (given([0.0, 0.0, -10000.0, -10000.0], "additive"), 2.0),
        "bool-keep": (given([True, True, False, False], "bool-keep"), 2.0),
        "bool-hide": (given([True, True, False, False], "bool-hide"), 15.0),
        "bias": (given([0.0, math.log(3), -math.inf, -math.inf], "additive"), 2.5),
        "all-hidden": (given([False] * 4, "bool-keep"), 0.0),
        "cached causal": (Mask.causal(), 8.5),
    }
    k = torch.zeros(1, 1, 4, _WIDTH, device=hw.device)
    v = torch.tensor([1.0, 3.0, 10.0, 20.0]).view(1, 1, 4, 1).repeat(1, 1, 1, _WIDTH).to(hw.device)
    for name, (mask, answer) in cases.items():
        out = hw.attention(k[:, :, :1], k, v, mask)
        expect_close(f"attention with the {name} mask", out, torch.full((1, 1, 1, _WIDTH), answer))


def dense_masks(hw: Accelerator) -> str:
    format = hw.capabilities.mask_format
    mask = Mask.causal() & Mask.padding(torch.tensor([[1, 0, 1]], device=hw.device))
    dense = hw.attention_mask(mask, 2, 3)
    expect(dense.device == hw.device, f"the dense mask is on {dense.device}, not {hw.device}")
    expect((dense.dtype == torch.bool) == format.startswith("bool"), f"a {format} mask is {dense.dtype}")
    seen = dense.cpu() if format == "bool-keep" else dense.cpu() == 0
    expected = [[[[True, False, False], [True, False, True]]]]
    expect(seen.tolist() == expected, f"read as {format}, the mask shows {seen.tolist()}, not {expected}")
    return format


def _masks(device: torch.device, queries: int) -> Iterator[tuple[str, Mask | None, Tensor]]:
    """Each kind of mask, with the scores it must add, worked out without `Mask`."""
    key = torch.arange(_KEYS)
    query = torch.arange(_KEYS - queries, _KEYS)[:, None]
    past = key <= query
    # The second row is padded on the left, so that under a causal mask its first queries see nothing.
    real = torch.stack([key < _KEYS - 5, key >= 3])
    documents = torch.stack([key // 8, key // 5])
    same = (documents[:, query] == documents[:, None, :])[:, None]
    bias = noise(1, _HEADS, queries, _KEYS, seed=4)

    def scores(keep: Tensor) -> Tensor:
        return torch.zeros(keep.shape).masked_fill(~keep, -math.inf)

    causal, padding = Mask.causal(), Mask.padding(real.to(device))
    yield "no", None, torch.zeros(())
    yield "a causal", causal, scores(past)
    yield "a padding", padding, scores(real[:, None, None])
    yield "a causal and padding", causal & padding, scores(past & real[:, None, None])
    yield "a document", causal & Mask.documents(documents.to(device)), scores(past & same)
    yield "a bias", causal & Mask.from_tensor(bias.to(device), "additive"), bias + scores(past)


def _formula(q: Tensor, k: Tensor, v: Tensor, added: Tensor, scale: float | None) -> Tensor:
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
    weights = (q @ k.mT * (_WIDTH**-0.5 if scale is None else scale) + added).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ v


def against_formula(
    hw: Accelerator,
    precision: str = "fp32",
    queries: int = _KEYS,
    key_heads: int = _HEADS,
    scale: float | None = None,
) -> str:
    require_dtype(hw, precision)
    shapes = [(_HEADS, queries), (key_heads, _KEYS), (key_heads, _KEYS)]
    inputs = [
        noise(_ROWS, *shape, _WIDTH, seed=seed).to(DTYPES[precision]) for seed, shape in enumerate(shapes)
    ]
    errors = [
        expect_same_function(
            f"attention with {name} mask",
            hw,
            partial(hw.attention, mask=mask, scale=scale),
            partial(_formula, added=added, scale=scale),
            inputs,
            TOLERANCE[precision],
        )
        for name, mask, added in _masks(hw.device, queries)
    ]
    return f"error {max(errors):.0e}"


def in_every_dtype(hw: Accelerator, **variation: Any) -> str:
    # Vendors' fused kernels often take only half precision, so fp32 alone would not reach them.
    usable = [name for name in TOLERANCE if name in hw.capabilities.dtypes]
    return ", ".join(f"{name} {against_formula(hw, name, **variation)}" for name in usable)


def packed(hw: Accelerator) -> str:
    lengths, errors = [9, 1, 11], []
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    same = sequence[:, None] == sequence

    def formula(*qkv: Tensor, sees: Tensor) -> Tensor:
        q, k, v = (part.transpose(0, 1)[None] for part in qkv)
        return _formula(q, k, v, sees.float().log(), None)[0].transpose(0, 1)

    for precision in (name for name in TOLERANCE if name in hw.capabilities.dtypes):
        inputs = [
            noise(_KEYS, heads, _WIDTH, seed=seed).to(DTYPES[precision])
            for seed, heads in enumerate((4, 2, 2))
        ]
        for causal in (True, False):
            error = expect_same_function(
                f"{'causal ' * causal}packed attention in {precision}",
                hw,
                partial(hw.packed_attention, lengths=lengths, causal=causal),
                partial(formula, sees=same.tril() if causal else same),
                inputs,
                TOLERANCE[precision],
            )
            errors.append(error)
    return f"error {max(errors):.0e}"


def dropout(hw: Accelerator) -> None:
    """With equal scores and the identity as values, the output is the dropped weights themselves."""
    zeros = torch.zeros(4, 4, _WIDTH, _WIDTH, device=hw.device)
    identity = torch.eye(_WIDTH).repeat(4, 4, 1, 1).to(hw.device)
    runs = []
    for _ in range(2):
        hw.seed_device(5)
        runs.append(hw.attention(zeros, zeros, identity, dropout=0.25).cpu() * _WIDTH)
    dropped = float((runs[0] == 0).float().mean())
    expect(abs(dropped - 0.25) < 0.03, f"dropout 0.25 drops {dropped:.2f} of the weights")
    expect_close("a weight that dropout kept", runs[0].max(), 1 / 0.75, 1e-2)
    expect(torch.equal(*runs), "dropout differs between two runs from one seed")


CHECKS = (
    Check("masks: known answers", known_answers, quick=True),
    Check("masks: dense format", dense_masks, quick=True),
    Check("attention fp32", against_formula, quick=True),
    Check("attention bf16", partial(against_formula, precision="bf16")),
    Check("attention fp16", partial(against_formula, precision="fp16")),
    Check("attention: cached keys", partial(in_every_dtype, queries=6)),
    Check("attention: grouped heads", partial(in_every_dtype, key_heads=2)),
    Check("attention: own scale", partial(in_every_dtype, scale=0.05)),
    Check("attention: packed rows", packed),
    Check("attention: dropout", dropout),
)
