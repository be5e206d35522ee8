"""Deciding, for each call of a fused model, what may be skipped. Anything unproven runs as it always did."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from accel import ops
from accel.backends.packing import Packing, as_array
from accel.fusion.current import CURRENT, FusedCall
from accel.fusion.modes import Modes, in_modes, modes_of
from accel.fusion.placeholders import LogitsSource, UnreadLogits
from accel.host_copies import host_copy

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("accel")

# The arguments that the proofs cover, and those that only flash attention reads.
_COVERED = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "decoder_input_ids", "decoder_attention_mask"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


@dataclass
class Proven:
    """What was shown to hold for one model.

    Attributes:
        positional: The names of `forward`'s arguments, in order.
        settings: What `settings_of` gave when the proofs were made.
        pipelined: Whether it is cut into stages, so that a call cannot be run again.
        attention: Whether its layers take accel's masks.
        documents: Whether they also do for rows whose positions restart.
        padding: Whether its blocks give real tokens the same result without the padding.
        any_side: Whether they also do for padding on the left, or inside a row.
        pooled: Whether no output depends on the padding, as in a classifier of whole rows.
        head: Whether its loss is a cross-entropy that can take deferred logits.
        shift: The logits at position i are scored against the label at i + shift. None if they are not.
        shift_labels: Whether the loss takes its targets from `shift_labels`.
        reads_logits: The gradient modes in which a caller has read the logits of a call with labels.
        reported: The reasons for running unfused that have been logged.
    """

    positional: tuple[str, ...]
    settings: object
    pipelined: bool
    attention: bool = False
    documents: bool = False
    padding: bool = False
    any_side: bool = False
    pooled: bool = False
    head: bool = False
    shift: int | None = None
    shift_labels: bool = False
    reads_logits: set[bool] = field(default_factory=set)
    reported: set[str] = field(default_factory=set)


def settings_of(model: "PreTrainedModel") -> object:
    """The settings that a script may change at any time, and which the proofs depend on."""
    config = model.config
    outputs = sorted(
        name for name, on in vars(config).items() if name.lstrip("_").startswith("output_") and on
    )
    loss = getattr(getattr(model, "_loss_function", None), "__qualname__", None)
    return config._attn_implementation, getattr(config, "return_dict", True), outputs, loss


def fused_call(
    model: nn.Module, call: Callable[..., Any], proven: Proven, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    given = dict(zip(proven.positional, args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    plan = None
    if why := _why_unfused(model, proven, given):
        _report(proven, given, f"A call runs without the fused attention and loss, because {why}.")
    else:
        plan = plan_call(model, proven, given)
    output = run_call(plan, call, args, kwargs)
    if plan is not None and (plan.defers_logits or (plan.skips_padding and not proven.pooled)):
        again = partial(_logits_of, model, proven, torch.is_grad_enabled(), modes_of(model), args, kwargs)
        if proven.pipelined:
            again = partial(output["logits"].recipe.values)
        output["logits"] = UnreadLogits.of(LogitsSource(again, output["loss"]), output["logits"])
    return output


def run_call(
    plan: FusedCall | None, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if plan is not None and plan.skips_padding:
        # A cache would hold the keys of all rows as one row.
        kwargs = kwargs | {"use_cache": False}
    token = CURRENT.set(plan)
    try:
        return call(*args, **kwargs)
    finally:
        CURRENT.reset(token)


def _logits_of(
    model: nn.Module,
    proven: Proven,
    had_gradients: bool,
    modes: Modes,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    if had_gradients not in proven.reads_logits:
        log.warning(
            "The logits of a fused call with labels were read, so the call runs again. From now on such "
            "calls %s gradients compute all the logits and all the padding.",
            "with" if had_gradients else "without",
        )
    before = proven.reads_logits
    proven.reads_logits = {True, False}
    try:
        with in_modes(modes):
            return model(*args, **kwargs)["logits"]
    finally:
        proven.reads_logits = before | {had_gradients}


def _report(proven: Proven, given: Mapping[str, Any], sentence: str) -> None:
    """Only of training calls, since generation is never fused."""
    if "labels" in given and torch.is_grad_enabled() and sentence not in proven.reported:
        proven.reported.add(sentence)
        log.warning(sentence)


def _why_unfused(model: nn.Module, proven: Proven, given: Mapping[str, Any]) -> str | None:
    for name, value in given.items():
        is_default = value is True if name == "return_dict" else isinstance(value, int) and not value
        if name not in _COVERED and not is_default:
            return f"it passes {name}"
    if "use_cache" in given and given["use_cache"] is not False:
        return "it passes use_cache"
    tokens = _tokens(given)
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 + ("input_ids" not in given) or not tokens.numel():
        return "its input is not a batch of rows of tokens"
    return None if settings_of(model) == proven.settings else "the model's config or loss has changed"


def _tokens(given: Mapping[str, Any]) -> Any:
    return given.get("input_ids", given.get("inputs_embeds"))


def plan_call(model: "PreTrainedModel", proven: Proven, given: Mapping[str, Any]) -> FusedCall:
    tokens, mask = _tokens(given), given.get("attention_mask")
    shape = tuple(tokens.shape[:2])
    plan = FusedCall(mask, given.get("position_ids"))
    loss_only = "labels" in given and torch.is_grad_enabled() not in proven.reads_logits
    if loss_only:
        plan.defers_logits, plan.labelled = proven.head, _labelled(proven, given)
    keep = numpy.ones(shape, bool) if mask is None else _on_host(mask)
    if not proven.attention or keep is None or keep.shape != shape:
        if proven.padding and keep is None:
            _report(proven, given, "Padding is computed, because the batch was not moved by the engine.")
        return plan
    keep = keep != 0
    if not keep.all():
        plan.skips_padding = _may_skip_padding(model, proven, given, keep, plan.labelled)
        if not plan.skips_padding:
            return plan
    elif mask is None and plan.position_ids is not None:
        positions = _on_host(plan.position_ids)
        if positions is None or positions.shape not in (shape, (1, shape[1])):
            return plan
        documents = (numpy.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(1)
        if documents.any():
            if not proven.documents:
                return plan
            plan.documents = Packing(keep, tokens.device, documents)
    plan.packing = Packing(keep, tokens.device)
    return plan


def _on_host(value: object) -> NDArray | None:
    copy = host_copy(value) if isinstance(value, Tensor) else None
    return None if copy is None else as_array(copy)


def _labelled(proven: Proven, given: Mapping[str, Any]) -> NDArray | None:
    """The positions whose logits the loss uses."""
    shifted = "shift_labels" in given
    labels = _on_host(given["shift_labels" if shifted else "labels"])
    if labels is None or labels.ndim != 2 or proven.shift is None or (shifted and not proven.shift_labels):
        return None
    shift = 0 if shifted else proven.shift
    return numpy.pad(labels[:, shift:] != ops.IGNORED, ((0, 0), (0, shift)))


def _may_skip_padding(
    model: "PreTrainedModel",
    proven: Proven,
    given: Mapping[str, Any],
    keep: NDArray,
    labelled: NDArray | None,
) -> bool:
    on_the_right = not (keep[:, 1:] > keep[:, :-1]).any()
    if proven.pooled:
        # A classifier reads a row's first token, or its last one that is not the padding token.
        ids, pad = _on_host(given.get("input_ids")), getattr(model.config, "pad_token_id", None)
        return bool(on_the_right and keep[:, 0].all() and ids is not None and (ids[~keep] == pad).all())
    if not proven.padding or labelled is None or labelled.shape != keep.shape or not keep.any():
        return False
    if (labelled & ~keep).any():
        why = "the loss has targets at padded positions"
        if proven.shift and not on_the_right:
            why += ": with padding on the left, give each row's first token the label -100"
        _report(proven, given, f"Padding is computed, because {why}.")
        return False
    return on_the_right or proven.any_side
