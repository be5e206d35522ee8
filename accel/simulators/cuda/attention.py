"""CUDA's three attention kernels. torch's own code chooses among them, and checks what each accepts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.simulators import attention, rules
from accel.simulators.attention import Attention, PackedAttention, distance_ahead, hide
from accel.simulators.cuda import varlen
from accel.simulators.operators import Driver

_NO_MASK, _TOP_LEFT, _BOTTOM_RIGHT = 0, 1, 2
# The efficient kernel pads each row of log-sums to a multiple of this.
_ALIGNMENT = 32
_UNSIMULATED = ("seqused_k", "seqlen_k", "alibi_slopes", "block_table", "window_size", "window_size_left")


def _refuse_unsimulated(options: dict[str, Any]) -> None:
    for name in _UNSIMULATED:
        given = options.get(name)
        if given.numel() if isinstance(given, Tensor) else given not in (None, -1):
            raise rules.not_simulated(f"Attention with {name}")


def _causal_bias(causal: int, bias: Tensor | None, q_len: int, k_len: int) -> Tensor | None:
    return hide(distance_ahead(q_len, k_len, causal == _BOTTOM_RIGHT) > 0, bias) if causal else bias


def _call(
    qkv: Sequence[Tensor], bias: Tensor | None, causal: int, seed: int, options: dict[str, Any]
) -> Attention:
    query, key, value = qkv
    _refuse_unsimulated(options)
    if _is_given(options.get("cum_seq_q")):
        raise rules.not_simulated("cuDNN's attention over packed rows")
    bias = _causal_bias(causal, bias, query.shape[2], key.shape[2])
    return Attention(query, key, value, options["scale"], bias, options["dropout_p"], seed)


def _is_given(offsets: Tensor | None) -> bool:
    return offsets is not None and offsets.numel() > 0


def _packed_flash(
    qkv: Sequence[Tensor], is_causal: bool, seed: int, options: dict[str, Any]
) -> PackedAttention:
    _refuse_unsimulated(options)
    lengths = varlen.check_flash(qkv[0], qkv[1], qkv[2], options)
    causal = _BOTTOM_RIGHT if is_causal or options.get("window_size_right") == 0 else _NO_MASK
    bias = partial(_causal_bias, causal, None)
    return PackedAttention(
        qkv[0], qkv[1], qkv[2], *lengths, options["scale"], bias, options["dropout_p"], seed
    )


def _packed_efficient(qkv: Sequence[Tensor], bias: Tensor | None, options: dict[str, Any]) -> PackedAttention:
    _refuse_unsimulated(options)
    if bias is not None or options["dropout_p"]:
        raise rules.not_simulated("Efficient attention over packed rows with a bias or dropout")
    lengths = varlen.check_efficient(qkv[0], qkv[1], qkv[2], options)
    causal = partial(_causal_bias, options["custom_mask_type"], None)
    return PackedAttention(qkv[0][0], qkv[1][0], qkv[2][0], *lengths, options["scale"], causal)


def _by_head(*tensors: Tensor) -> Any:
    """Between [batch, length, heads, width], which two of the kernels take, and heads first."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _by_position(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in _by_head(*tensors)]


def _seed(driver: Driver, options: dict[str, Any]) -> int:
    return attention.dropout_seed(driver) if options["dropout_p"] else 0


def _number(value: int = 0) -> Tensor:
    return torch.tensor(value, device="cpu")


def _flash(driver: Driver, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, **options: Any) -> Any:
    seed, causal = _seed(driver, options), _BOTTOM_RIGHT if is_causal else _NO_MASK
    if _is_given(options["cum_seq_q"]):
        out, log_sum = _packed_flash((query, key, value), is_causal, seed, options).forward()
    else:
        out, log_sum = _call(_by_head(query, key, value), None, causal, seed, options).forward()
        (out,) = _by_position(out)
    return out, log_sum, _number(seed).repeat(2), _number(), query.new_empty(0)


def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    rng_state: Tensor,
    **options: Any,
) -> Any:
    if _is_given(options["cum_seq_q"]):
        return _packed_flash((query, key, value), is_causal, int(rng_state[0]), options).backward(grad_out)
    causal = _BOTTOM_RIGHT if is_causal else _NO_MASK
    call = _call(_by_head(query, key, value), None, causal, int(rng_state[0]), options)
    return tuple(_by_position(*call.backward(*_by_head(grad_out))[:3]))


def _efficient(
    driver: Driver, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **options: Any
) -> Any:
    if _is_given(options["cu_seqlens_q"]):
        call, longest = _packed_efficient((query, key, value), bias, options), options["max_seqlen_q"]
        out, log_sum = call.forward()
        width = longest + -longest % _ALIGNMENT if options["compute_log_sumexp"] else 0
        rows = [F.pad(row, (0, width - row.shape[1])) for row in log_sum.split(call.q_lengths, 1)]
        # torch hands the backward pass 0 for a longest key that it was not told.
        return out[None], torch.stack(rows), _number(), _number(), longest, options["max_seqlen_k"] or 0
    seed = _seed(driver, options)
    out, log_sum = _call(
        _by_head(query, key, value), bias, options["custom_mask_type"], seed, options
    ).forward()
    log_sum = F.pad(log_sum, (0, -log_sum.shape[-1] % _ALIGNMENT))
    log_sum = log_sum if options["compute_log_sumexp"] else log_sum[..., :0]
    return *_by_position(out), log_sum, _number(seed), _number(), query.shape[1], key.shape[1]


def _efficient_backward(
    grad_out_: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **options: Any
) -> Any:
    if _is_given(options["cu_seqlens_q"]):
        packed = _packed_efficient((query, key, value), bias, options)
        return *(gradient[None] for gradient in packed.backward(grad_out_[0])), None
    seed = int(options["philox_seed"])
    call = _call(_by_head(query, key, value), bias, options["custom_mask_type"], seed, options)
    *gradients, by_score = call.backward(*_by_head(grad_out_))
    by_bias = by_score.to(bias.dtype) if bias is not None and options["bias_requires_grad"] else None
    return *_by_position(*gradients), by_bias


def _cudnn(
    driver: Driver, query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None, **options: Any
) -> Any:
    seed, causal = _seed(driver, options), _TOP_LEFT if options["is_causal"] else _NO_MASK
    out, log_sum = _call((query, key, value), attn_bias, causal, seed, options).forward()
    # cuDNN lays its output out as the queries are.
    out = torch.empty_like(query).copy_(out) if out.shape == query.shape else out
    return out, log_sum[..., None], None, None, query.shape[2], key.shape[2], _number(seed), _number(), None


def _cudnn_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None, **options: Any
) -> Any:
    causal = _TOP_LEFT if options["is_causal"] else _NO_MASK
    return _call((query, key, value), attn_bias, causal, int(options["philox_seed"]), options).backward(
        grad_out
    )[:3]


def kernels(driver: Driver) -> dict[str, Callable[..., Any]]:
    return {
        "aten::_flash_attention_forward": partial(_flash, driver),
        "aten::_flash_attention_backward": _flash_backward,
        "aten::_efficient_attention_forward": partial(_efficient, driver),
        "aten::_efficient_attention_backward": _efficient_backward,
        "aten::_scaled_dot_product_cudnn_attention": partial(_cudnn, driver),
        "aten::_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    }
