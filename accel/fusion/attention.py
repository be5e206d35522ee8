"""accel's attention and rotary kernel inside a Transformers model's own attention layers.

The model asks Transformers for a mask and gets a `DeferredMask`, which it hands to each block and on to the
attention function. All that a block needs thus travels in its arguments, so recomputing it needs no state.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops
from accel.backends import accelerator_for
from accel.backends.packing import Packing
from accel.fusion.current import FusedCall, current_call
from accel.fusion.twin import agree
from accel.torch_internals import viewed

# Set on each attention layer whose own function was shown to be plain softmax attention.
PLAIN = "_accel_plain_attention"

# Transformers' mask builders: whether each is causal, and the config's name for its window.
_BUILDERS = {
    "create_causal_mask": (True, None),
    "create_bidirectional_mask": (False, None),
    "create_sliding_window_causal_mask": (True, "sliding_window"),
    "create_bidirectional_sliding_window_mask": (False, "sliding_window"),
    "create_chunked_causal_mask": (True, "attention_chunk_size"),
}
_CACHES = ("cache", "past_key_values")
_PLAIN_MASK_ARGUMENTS = {
    "config",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "cache_position",
    *_CACHES,
}


class DeferredMask:
    """A mask that is built only if some layer needs it as a tensor.

    Attributes:
        packing: The real tokens of the batch.
        skips_padding: Whether blocks see only those tokens, as one row.
        sequences: The runs of tokens that attend to each other. None if the mask hides more than that.
        causal: Whether a query sees only the keys up to its own.
    """

    def __init__(
        self,
        call: FusedCall,
        packing: Packing,
        sequences: Packing | None,
        causal: bool,
        build: Callable[[], Any],
    ) -> None:
        self.packing, self.sequences, self.causal = packing, sequences, causal
        self.skips_padding, self.checks_attention = call.skips_padding, call.checks_attention
        self._build = build
        self._built: list[Tensor | None] = []

    def dense(self) -> Tensor | None:
        if not self._built:
            self._built.append(self._build())
        return self._built[0]


def attention_substitute(name: str, value: Any) -> object:
    if name == "ALL_ATTENTION_FUNCTIONS" and hasattr(value, "get_interface"):
        return _AttentionFunctions(value)
    return None


def mask_substitute(name: str, value: Any) -> object:
    is_builder = name in _BUILDERS and getattr(value, "__module__", "") == "transformers.masking_utils"
    return partial(_defer_mask, value, *_BUILDERS[name]) if is_builder else None


def rotary_substitute(name: str, value: Any) -> object:
    if "rotary" not in name or not callable(value):
        return None
    function = value.forward if isinstance(value, nn.Module) else value
    return (
        partial(_rotate, value)
        if list(inspect.signature(function).parameters)[2:4] == ["cos", "sin"]
        else None
    )


def _defer_mask(
    builder: Callable[..., Any], causal: bool, window: str | None, *args: Any, **options: Any
) -> Any:
    call = current_call()
    build: Callable[[], Any] = partial(builder, *args, **options)
    given = {name: value for name, value in options.items() if value is not None}
    if args or call is None or call.packing is None or not _is_for_the_batch(call, call.packing, given):
        return build()
    config, sequences = given["config"], call.packing
    has_cache = any(name in given for name in _CACHES)
    if call.documents is not None and "position_ids" in given and not has_cache:
        if given["position_ids"] is not call.position_ids:
            return build()
        sequences = call.documents
    hides_more = bool(given.keys() - _PLAIN_MASK_ARGUMENTS) or (
        causal and not getattr(config, "is_causal", True)
    )
    if window is not None:
        hides_more |= (getattr(config, window, None) or 0) < call.packing.shape[1]
    if has_cache:
        # The builder asks the cache for its length, which the first layer changes.
        built = build() if hides_more else None
        build = (lambda: built) if hides_more else partial(builder, **options | _without_cache(given))
    return DeferredMask(call, call.packing, None if hides_more else sequences, causal, build)


def _without_cache(given: dict[str, Any]) -> dict[str, None]:
    """With a cache Transformers does not keep documents apart, so their positions go too."""
    return dict.fromkeys(given.keys() & {"position_ids", *_CACHES})


def _is_for_the_batch(call: FusedCall, packing: Packing, given: dict[str, Any]) -> bool:
    """Whether the model asks for self-attention over the caller's tokens, under the caller's mask."""
    embedded, mask = given.get("inputs_embeds"), given.get("attention_mask")
    if embedded is None or embedded.shape[:2] != packing.shape or "encoder_hidden_states" in given:
        return False
    if mask is None or call.attention_mask is None or mask is call.attention_mask:
        return mask is call.attention_mask
    return isinstance(mask, Tensor) and _memory_of(mask) == _memory_of(call.attention_mask)


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    base = viewed(tensor)
    return id(tensor if base is None else base), tensor.storage_offset(), tensor.shape, tensor.stride()


class _AttentionFunctions:
    """Stands for Transformers' registry of attention functions."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_attend, self._registry.get_interface(name, default))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(_attend, self._registry[name])


def _attend(
    own: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    """Takes [batch, heads, length, width], and returns [batch, length, heads, width] and no weights."""
    mask = attention_mask
    if not isinstance(mask, DeferredMask):
        return own(module, query, key, value, mask, *rest, **options)
    if mask.checks_attention:
        vars(module)[PLAIN] = not rest and _is_plain(partial(own, module), query, key, value, options)
    dropout = options.get("dropout", 0.0)
    if mask.sequences is None or not getattr(module, PLAIN, False) or (dropout and not module.training):
        attend = torch.compiler.disable(_attend_as_the_model_does)
        return attend(partial(own, module), (query, key, value), mask, rest, options)
    q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in _in_one_dtype(query, key, value))
    out = accelerator_for(q.device).packed_attention(
        q, k, v, mask.sequences.lengths, causal=mask.causal, scale=options.get("scaling"), dropout=dropout
    )
    return out.unflatten(0, (query.shape[0], query.shape[2])), None


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """Under autocast, a norm or the model's own rotation leaves queries and keys wider than the values."""
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return list(tensors)
    return [tensor.to(torch.get_autocast_dtype(device_type)) for tensor in tensors]


def _attend_as_the_model_does(
    own: Callable[..., Any],
    inputs: tuple[Tensor, ...],
    mask: DeferredMask,
    rest: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """For windows, soft caps and sinks: the model's own function, on rows with their padding put back."""
    if not mask.skips_padding:
        return own(*inputs, mask.dense(), *rest, **options)
    rows = [mask.packing.unpack(heads[0].transpose(0, 1)).transpose(1, 2) for heads in inputs]
    return mask.packing.pack(own(*rows, mask.dense(), *rest, **options)[0])[None], None


def _is_plain(own: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Large scores bring out a soft cap, and small ones a sink or a bias."""
    sees_all = q.new_zeros(len(q), 1, q.shape[2], k.shape[2])
    for factor in (0.1, 1.0, 30.0):
        theirs = own(q * factor, k, v, sees_all, **options)[0]
        ours = F.scaled_dot_product_attention(q * factor, k, v, scale=options.get("scaling"), enable_gqa=True)
        if not agree(ours.transpose(1, 2), theirs, tolerance=1e-4):
            return False
    return options.get("softcap") is None


def _rotate(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Transformers' tables are [batch, length, rotated width], and hold each angle twice."""
    if (
        options
        or len(args) != 4
        or [tensor.dim() for tensor in args] != [4, 4, 3, 3]
        or args[2].requires_grad
    ):
        return own(*args, **options)
    q, k, cos, sin = args
    cos, sin = (table[:, None, :, : table.shape[-1] // 2].float().contiguous() for table in (cos, sin))
    return ops.rotary(q, cos, sin), ops.rotary(k, cos, sin)
