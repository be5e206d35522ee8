"""`npu_fusion_attention` on the host. It checks what the card checks, and computes what it is told."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.simulators import attention
from accel.simulators.attention import Attention, PackedAttention, distance_ahead, hide, lengths_from
from accel.simulators.npu.kernels import check_inputs
from accel.simulators.operators import Driver
from accel.simulators.rules import broken, not_simulated, refuse

_CAUSAL_MASK_SIZE = 2048
_BANDED, _TOP_LEFT, _BOTTOM_RIGHT = 0, 2, 3
# The `inner_precise` under which a query that sees nothing gives zeros.
_MINDS_BLIND_ROWS = 2
# In the TND layout.
_MAX_SEQUENCES, _MAX_TOKENS = 2048, 2**20
# The kernel repeats each row's statistics so many times.
_LANES = 8
# For each layout, the order of axes that gives [batch, heads, length, width] once H is split into heads.
_AXES = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


def describe(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Attention | PackedAttention:
    """`options` are the vendor's other arguments, by name."""
    layout, mode, keep_prob = options["input_layout"].upper(), options["sparse_mode"], options["keep_prob"]
    pse, mask = options["pse"], options["atten_mask"]
    check_inputs("npu_fusion_attention", "attention", query, key, value, pse, second_generation=True)
    if mode > _BOTTOM_RIGHT or options.get("sink") is not None:
        raise not_simulated(f"npu_fusion_attention with sparse_mode {mode} or a sink")
    if options["padding_mask"] is not None:
        raise broken("attention-mask", "the card does not support padding_mask. Put padding into atten_mask.")
    if not 0 < keep_prob <= 1:
        raise broken("attention", f"keep_prob is the share that dropout keeps, in (0, 1], not {keep_prob}.")
    if layout == "TND":
        return _describe_packed(query, key, value, options)
    q, k, v = _by_head(query, key, value, options["head_num"], layout)
    bias = None if pse is None else pse.float() * options["scale"]
    if mask is not None:
        hidden = _hidden(_checked_mask(mask, q, k, mode).bool(), q.shape[2], k.shape[2], options)
        # Otherwise finite, so that a query that sees nothing gets an average, and neither zeros nor NaN.
        zeros = options["inner_precise"] == _MINDS_BLIND_ROWS
        bias = hide(hidden, bias, -torch.inf if zeros else torch.finfo(torch.float32).min)
    return Attention(q, k, v, options["scale"], bias, 1 - keep_prob)


def _describe_packed(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> PackedAttention:
    if options["pse"] is not None:
        raise not_simulated("npu_fusion_attention with pse in layout TND")
    if not q.dim() == k.dim() == v.dim() == 3 or k.shape != v.shape or max(len(q), len(k)) > _MAX_TOKENS:
        raise broken(
            "attention",
            f"layout TND takes [tokens, heads, width] with at most {_MAX_TOKENS} tokens, and values of the "
            f"keys' shape, not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}.",
        )
    _by_head(q[None], k[None], v[None], options["head_num"], "BSND")
    q_lengths, k_lengths = (
        _packed_lengths(options, name, len(part))
        for name, part in (("actual_seq_qlen", q), ("actual_seq_kvlen", k))
    )
    if not len(q_lengths) == len(k_lengths) <= _MAX_SEQUENCES:
        raise broken(
            "attention",
            f"actual_seq_qlen and actual_seq_kvlen need the same number of entries, at most "
            f"{_MAX_SEQUENCES}, not {len(q_lengths)} and {len(k_lengths)}.",
        )
    mask, fixed = options["atten_mask"], options["sparse_mode"] in (_TOP_LEFT, _BOTTOM_RIGHT)
    shape = [_CAUSAL_MASK_SIZE] * 2 if fixed else [max(q_lengths), max(k_lengths)]
    if mask is not None and (mask.dtype not in (torch.bool, torch.uint8) or list(mask.shape) != shape):
        raise broken(
            "attention-mask",
            f"in layout TND with sparse_mode {options['sparse_mode']}, atten_mask must be bool or uint8 of "
            f"shape {shape}, not {mask.dtype} of shape {list(mask.shape)}.",
        )

    def bias(q_len: int, k_len: int) -> Tensor | None:
        if mask is None:
            return None
        hidden = _hidden((mask if fixed else mask[:q_len, :k_len]).bool(), q_len, k_len, options)
        return hide(hidden, None, torch.finfo(torch.float32).min)

    return PackedAttention(q, k, v, q_lengths, k_lengths, options["scale"], bias, 1 - options["keep_prob"])


def _packed_lengths(options: dict[str, Any], name: str, tokens: int) -> list[int]:
    ends = options[name]
    ends = ends.tolist() if isinstance(ends, Tensor) else list(ends or ())
    # Zeros at the end stand for sequences that take no part.
    while ends and not ends[-1]:
        ends.pop()
    return lengths_from(ends, tokens, name)


def in_layout(by_head: Tensor, layout: str) -> Tensor:
    """A packed call's results are in their layout already."""
    if layout.upper() == "TND":
        return by_head
    arranged = by_head.movedim((0, 1, 2, 3), _AXES[layout.upper()]).contiguous()
    return arranged.flatten(2) if len(layout) == 3 else arranged


def _forward(driver: Driver, as_tensors: bool, **arguments: Any) -> tuple[Any, ...]:
    call = describe(**arguments)
    seed = attention.dropout_seed(driver) if call.dropout else 0
    out, log_sum = replace(call, seed=seed).forward()
    # The card keeps each row's largest score and its sum. Any pair with the same log-sum serves.
    largest = torch.stack([log_sum.t() if isinstance(call, PackedAttention) else log_sum] * _LANES, -1)
    rest = (torch.tensor([seed]), torch.tensor([0])) if as_tensors else (seed, 0, 0)
    return (
        in_layout(out, arguments["input_layout"]),
        largest,
        torch.ones_like(largest),
        out.new_empty(0),
        *rest,
    )


def _backward(dy: Tensor, scale_value: float, seed: int | Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    layout, pse = arguments["input_layout"].upper(), arguments["pse"]
    call = replace(describe(scale=scale_value, **arguments), seed=int(seed))
    if isinstance(call, PackedAttention):
        return *call.backward(dy), dy.new_empty(0), dy.new_empty(0, dtype=torch.float32)
    dy = dy.unflatten(2, (arguments["head_num"], -1)) if dy.dim() == 3 else dy
    *gradients, by_score = call.backward(dy.permute(_AXES[layout]))
    by_pse = dy.new_empty(0) if pse is None else (by_score * scale_value).sum_to_size(pse.shape).to(pse.dtype)
    return *(in_layout(gradient, layout) for gradient in gradients), by_pse, by_score.new_empty(0)


def kernels(driver: Driver) -> dict[str, Callable[..., Any]]:
    """The third version is the one that torch_npu's `scaled_dot_product_attention` calls."""
    return {
        "npu::npu_fusion_attention": partial(_forward, driver, False),
        "npu::npu_fusion_attention_v3": partial(_forward, driver, True),
        "npu::npu_fusion_attention_grad": _backward,
        "npu::npu_fusion_attention_grad_v3": _backward,
    }


def _by_head(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> list[Tensor]:
    parts = [query, key, value]
    if layout in _AXES and all(part.dim() == len(layout) and part.numel() for part in parts):
        width = max(query.shape[2] // heads, 1)
        if layout.endswith("H") and not any(part.shape[2] % width for part in parts):
            parts = [part.unflatten(2, (-1, width)) for part in parts]
        if parts[0].dim() == 4:
            q, k, v = (part.permute(_AXES[layout]) for part in parts)
            alike = k.shape[:3] == v.shape[:3] and (len(q), q.shape[3]) == (len(k), k.shape[3])
            narrow = v.shape[3] <= q.shape[3] <= 768
            if alike and narrow and q.shape[1] == heads <= 256 and heads % k.shape[1] == 0:
                return [q, k, v]
    raise broken(
        "attention",
        f"shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)} are not {heads} heads in "
        f"layout {layout!r}. The layouts are {', '.join(_AXES)} and TND; values are no wider than keys; "
        "and there are at most 256 heads, of width 768 or less.",
    )


def _checked_mask(mask: Tensor, q: Tensor, k: Tensor, sparse_mode: int) -> Tensor:
    if mask.dtype not in (torch.bool, torch.uint8):
        explanation = (
            f"atten_mask must be bool or uint8, True where hidden, not {mask.dtype}. "
            "hw.attention and hw.attention_mask give each backend its own format."
        )
        refuse(broken("attention-mask", explanation))
    rows, heads, square = q.shape[0], q.shape[1], [q.shape[2], k.shape[2]]
    shapes = [square, [1, 1, *square], [rows, 1, *square], [rows, heads, *square]]
    if sparse_mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        shapes = [[_CAUSAL_MASK_SIZE] * 2]
    if list(mask.shape) not in shapes:
        explanation = (
            f"with sparse_mode {sparse_mode}, atten_mask must have shape {' or '.join(map(str, shapes))}, "
            f"not {list(mask.shape)}. The kernel does not broadcast over queries or keys."
        )
        refuse(broken("attention-mask", explanation))
        if sparse_mode in (_TOP_LEFT, _BOTTOM_RIGHT):
            return torch.ones(shapes[0], dtype=torch.bool, device="cpu").triu(1)
    return mask


def _hidden(mask: Tensor, q_len: int, k_len: int, options: dict[str, Any]) -> Tensor:
    mode = options["sparse_mode"]
    ahead = distance_ahead(q_len, k_len, mode == _BOTTOM_RIGHT)
    if mode == _BANDED:
        return mask | (ahead > options["next_tockens"]) | (-ahead > options["pre_tockens"])
    if mode not in (_TOP_LEFT, _BOTTOM_RIGHT):
        return mask
    # The fixed mask is read by a key's distance from the diagonal.
    return mask[(-ahead).clamp(0, _CAUSAL_MASK_SIZE - 1), ahead.clamp(0, _CAUSAL_MASK_SIZE - 1)]
