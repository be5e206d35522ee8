"""Trying each replacement on a model's twin. The model gets those that leave the twin's results alone."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops
from accel.fusion.attention import PLAIN, attention_substitute, mask_substitute, rotary_substitute
from accel.fusion.calls import Proven, plan_call, run_call, settings_of
from accel.fusion.classes import change_class, uses
from accel.fusion.head import DeferringHead
from accel.fusion.padding import skip_padding_in
from accel.fusion.twin import Twins, Watcher, agree, watched

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Batch = dict[str, Any]

# No other size in a model is likely to equal the number of rows, their length or the 19 real tokens.
_LENGTHS = (11, 5, 3)


@dataclass
class _Result:
    outputs: dict[str, Tensor]
    # The real tokens' hidden states after each block.
    states: list[Tensor]
    watcher: Watcher


class Prover:
    """Makes each replacement that holds, and says what it did."""

    def __init__(self, model: "PreTrainedModel", twins: Twins, pipelined: bool) -> None:
        self._model, self._twins = model, twins
        self._blocks = _blocks_with_attention(model)
        self._expected: dict[int, _Result] = {}
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.proven = Proven(tuple(names), settings_of(model), pipelined)
        self._padded = _batch(model.config)

    def replace_all(self, kernels: Collection[str]) -> list[str]:
        if why := self._read_the_loss():
            return [f"Attention, padding and the loss are left to the model: {why}."]
        self._full = self._padded | {"attention_mask": torch.ones_like(self._padded["attention_mask"])}
        sentences = [self._attention(), self._padding(), self._head()]
        return [*sentences, *(self._rotary() if "rotary" in kernels else ())]

    def _read_the_loss(self) -> str | None:
        """See whether the twin runs, and which labels its cross-entropy is given."""
        labels = self._padded["labels"]
        try:
            targets = self._unfused(self._padded).watcher.targets
        except Exception:
            # Its labels are not one for each token.
            del self._padded["labels"]
            try:
                self._unfused(self._padded)
            except Exception as error:
                return f"it could not be tried on rows of tokens with stand-in weights ({_brief(error)})"
            return None
        if "loss" not in self._unfused(self._padded).outputs:
            del self._padded["labels"]
        elif len(targets) == 1:
            seen, shifted = targets[0].flatten().tolist(), F.pad(labels[:, 1:], (0, 1), value=ops.IGNORED)
            forms = ((0, labels), (1, shifted), (1, labels[:, 1:]))
            self.proven.shift = next((n for n, form in forms if form.flatten().tolist() == seen), None)
            other = labels.flip(0)
            try:
                again = self._run(self._twins.make(), self._padded | {"shift_labels": other}, None)
                self.proven.shift_labels = torch.equal(again.watcher.targets[0].flatten(), other.flatten())
            except Exception:
                self.proven.shift_labels = False
        return None

    def _attention(self) -> str:
        name = self._model.config._attn_implementation
        if not self._blocks:
            return "Attention is not replaced: its layers do not use Transformers' attention interface."
        if name not in ("sdpa", "eager", None):
            return (
                f'Attention stays with {name}. Load the model with attn_implementation="sdpa" to replace it.'
            )
        twin, proven = self._twins.make(), replace(self.proven, attention=True)
        _take_masks(twin)
        if why := self._differs(twin, proven, self._full, checks_attention=True):
            return f"Attention is not replaced: {why}."
        plain = {name: vars(layer)[PLAIN] for name, layer in twin.named_modules() if PLAIN in vars(layer)}
        if not plain:
            return "Attention is not replaced: the model builds its masks in a way of its own."
        _take_masks(self._model)
        for name, verdict in plain.items():
            vars(self._model.get_submodule(name))[PLAIN] = verdict
        self.proven.attention = True
        restarting = {name: value for name, value in self._full.items() if name != "attention_mask"}
        restarting |= {"position_ids": torch.arange(max(_LENGTHS))[None] % 4, "use_cache": False}
        self.proven.documents = not self._differs(twin, replace(proven, documents=True), restarting)
        own = len(plain) - sum(plain.values())
        sentence = f"{sum(plain.values())} of {len(plain)} attention layers use accel's attention."
        if own:
            sentence += f" {own} keep their own, which is not plain softmax: it caps, biases or has sinks."
        if getattr(self._model.config, "sliding_window", None):
            sentence += " A layer with a sliding window keeps its own for rows longer than the window."
        return sentence

    def _padding(self) -> str:
        if not self.proven.attention:
            return "Padding is computed, since the model keeps its own masks."
        if self.proven.pipelined:
            return "Padding is computed: a pipeline's earlier stages do not see which positions have labels."
        has_labels = self.proven.shift is not None
        twin, proven = self._twins.make(), replace(self.proven, padding=True, pooled=not has_labels)
        if not has_labels and "labels" in self._padded:
            return "Padding is computed: the loss is not one cross-entropy, so it may use padded positions."
        if not plan_call(twin, proven, self._padded).skips_padding:
            return "Padding is computed: the model's config names no padding token."
        self._skip_padding(twin)
        if why := self._differs(twin, proven, self._padded):
            return f"Padding is computed: without it, {why}."
        self._skip_padding(self._model)
        self.proven.padding, self.proven.pooled = True, proven.pooled
        if proven.pooled:
            return "Blocks skip the padding of rows that are padded on the right."
        # One row, since some recurrent layers mask their padding only in a batch of several.
        scattered = {name: value[:1].clone() for name, value in self._padded.items()}
        scattered["attention_mask"][0, [0, 1, 5]] = 0
        scattered["labels"][0, [0, 1, 2, 5, 6]] = ops.IGNORED
        self.proven.any_side = not self._differs(twin, replace(proven, any_side=True), scattered)
        side = "" if self.proven.any_side else " on the right"
        return f"Blocks skip the padding{side} in calls with labels, unless a padded position has a target."

    def _skip_padding(self, model: nn.Module) -> None:
        for name in self._blocks:
            skip_padding_in(model.get_submodule(name))

    def _head(self) -> str:
        name = _head_of(self._model)
        if name is None or self.proven.shift is None:
            return (
                "The loss is not replaced: it is not one cross-entropy over a plain linear vocabulary head."
            )

        def defer(model: nn.Module) -> None:
            model.get_submodule(name).__class__ = DeferringHead

        twin = self._twins.make()
        defer(twin)
        if why := self._differs(twin, replace(self.proven, head=True), self._padded):
            return f"The loss is not replaced: {why}."
        defer(self._model)
        self.proven.head = True
        return f"{name} and the loss are computed in chunks, on labelled positions only."

    def _rotary(self) -> list[str]:
        twin = self._twins.make()
        if not (layers := _rotate(twin)):
            return []
        if why := self._differs(twin, None, self._padded):
            return [f"Rotary embeddings are not replaced: with the kernel, {why}."]
        _rotate(self._model)
        return [f"{layers} attention layers use the backend's rotary kernel."]

    def _unfused(self, batch: Batch) -> _Result:
        key = hash(repr(batch))
        if key not in self._expected:
            self._expected[key] = self._run(self._twins.make(), batch, None)
        return self._expected[key]

    def _differs(
        self, twin: nn.Module, proven: Proven | None, batch: Batch, checks_attention: bool = False
    ) -> str | None:
        """How the twin's fused results differ from the unfused ones, or None if they do not."""
        try:
            theirs, ours = self._unfused(batch), self._run(twin, batch, proven, checks_attention)
        except Exception as error:
            return f"the model's code fails ({_brief(error)})"
        if proven and proven.padding and sum(_LENGTHS) in ours.watcher.counted - theirs.watcher.counted:
            return "its blocks number the positions themselves"
        if len(ours.states) != len(theirs.states) or not all(map(agree, ours.states, theirs.states)):
            return "its blocks give other results"
        unread = (
            {"logits"} if proven and proven.shift is not None and (proven.padding or proven.head) else set()
        )
        for name, expected in theirs.outputs.items():
            if name not in unread and not (name in ours.outputs and agree(ours.outputs[name], expected)):
                return f"the model gives another {name}"
        return None

    def _run(
        self, twin: nn.Module, batch: Batch, proven: Proven | None, checks_attention: bool = False
    ) -> _Result:
        states: list[Tensor] = []
        keep = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) != 0

        def note(block: nn.Module, args: object, output: Any) -> None:
            hidden = output if isinstance(output, Tensor) else output[0]
            states.append(hidden[keep] if hidden.shape[:2] == keep.shape else hidden)

        hooks = [twin.get_submodule(name).register_forward_hook(note) for name in self._blocks]
        try:
            with watched() as watcher:
                plan = plan_call(twin, proven, batch) if proven else None
                if plan:
                    plan.checks_attention = checks_attention
                output = run_call(plan, twin, (), batch)
        finally:
            for hook in hooks:
                hook.remove()
        return _Result(_tensors_in(output), states, watcher)


def _tensors_in(output: Mapping[str, Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, value in output.items():
        if isinstance(value, (tuple, list)):
            found |= _tensors_in({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif isinstance(value, Tensor):
            found[name] = value
    return found


def _batch(config: Any) -> Batch:
    """Rows padded on the right, with labels that are valid for a head of any size."""
    generator = torch.Generator().manual_seed(0)
    shape = (len(_LENGTHS), max(_LENGTHS))
    keep = torch.arange(shape[1]) < torch.tensor(_LENGTHS)[:, None]
    pad = getattr(config, "pad_token_id", None)
    ids = torch.randint(3, 16, shape, generator=generator)
    labels = torch.randint(2, shape, generator=generator)
    labels[0, 2] = labels[1, 3] = ops.IGNORED
    return {
        "input_ids": ids.masked_fill(ids == pad, 2).masked_fill(~keep, pad)
        if isinstance(pad, int) and pad >= 0
        else ids,
        "attention_mask": keep.long(),
        "labels": labels.masked_fill(~keep, ops.IGNORED),
    }


def _blocks_with_attention(model: nn.Module) -> list[str]:
    """The names of the outermost members of module lists that hold an attention layer."""
    blocks: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{one}." for one in blocks)):
            blocks += [
                f"{name}.{index}"
                for index, block in module.named_children()
                if any(uses(layer, attention_substitute) for layer in block.modules())
            ]
    return blocks


def _head_of(model: "PreTrainedModel") -> str | None:
    """peft wraps a head that it trains whole, and calls the last linear layer in the wrapper."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        return None
    linear = [layer for layer in head.modules() if type(layer) in (nn.Linear, ops.Linear)]
    return next((name for name, layer in model.named_modules() if linear and layer is linear[-1]), None)


def _take_masks(model: nn.Module) -> None:
    for module in model.modules():
        for substitute in (attention_substitute, mask_substitute):
            if uses(module, substitute):
                change_class(module, substitute)


def _rotate(model: nn.Module) -> int:
    layers = [module for module in model.modules() if uses(module, rotary_substitute)]
    for layer in layers:
        change_class(layer, rotary_substitute)
    return len(layers)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition('. ')[0].partition(chr(10))[0][:100]}"
