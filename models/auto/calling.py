"""Calling one of Transformers' causal language models as accel's tasks and its sampler call their own."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.backends.transfers import upload
from accel.host_copies import host_copy, remember
from accel.models.auto import library, structure
from accel.models.auto.config import TransformersConfig
from accel.ops import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# How a forward hands its unshifted logits and its further keywords to Transformers' common loss.
_COMMON_LOSS = re.compile(r"self\.loss_function\(\s*(logits=)?(lm_)?logits,(?:[^()]|\([^()]*\))*\*\*kwargs")
# It depends on the class and the release. A class with none of these reads the whole text at each step.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class NextTokenLoss:
    """A task's loss function. The tasks' labels are already shifted, and Transformers' are not."""

    def __init__(self, config: TransformersConfig) -> None:
        self._takes_shifted_labels = _takes_shifted_labels(config.lay_out())

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Padding needs no mask: it follows every counted token, and the model is causal.
        inputs: dict[str, Tensor | bool] = {"input_ids": batch["input_ids"], "use_cache": False}
        if "document_ids" in batch:
            inputs["position_ids"] = positions_in_documents(batch["document_ids"])
        labels = batch["labels"].contiguous()
        if self._takes_shifted_labels:
            # The model computes the loss, so a fused head can do without whole logits.
            return {"loss": model(**inputs, labels=labels, shift_labels=labels, return_dict=True)["loss"]}
        logits = model(**inputs, return_dict=True)["logits"]
        return {"loss": F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED)}


def _takes_shifted_labels(model: PreTrainedModel) -> bool:
    """Older classes accept `shift_labels` too and ignore it, so only their code tells."""
    try:
        source = inspect.getsource(type(model).forward)
    except OSError:
        return False
    return _COMMON_LOSS.search(source) is not None and library.has_causal_loss(model)


def positions_in_documents(documents: Tensor) -> Tensor:
    """Positions that restart with each document, from which Transformers masks the documents apart."""
    # On the host where possible, so that attention can read them without waiting for the device.
    known = host_copy(documents)
    ids = documents if known is None else known
    columns = torch.arange(ids.shape[1], device=ids.device)
    positions = columns - (columns * (ids != ids.roll(1, 1))).cummax(1).values
    if positions.device == documents.device:
        return positions
    moved = upload(positions, documents.device)
    remember(moved, positions)
    return moved


class _Reached(Exception):
    """Carries the first block's arguments out of a forward pass."""


def separates_documents(config: TransformersConfig) -> bool:
    """Whether only attention mixes tokens, and restarting positions change the mask that a block gets."""
    model = config.lay_out()
    name, kinds = structure.blocks_name(model), getattr(model.config.get_text_config(), "layer_types", None)
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    if name is None or convolves or not {*(kinds or ())} <= {"full_attention", "sliding_attention"}:
        return False
    library.initialise(model, [name for name, _ in model.named_buffers(remove_duplicate=False)], seed=0)
    for module in model.modules():
        for attribute, empty in list(module.named_parameters(recurse=False)):
            # One number that stands for the whole weight, which so takes no memory.
            zeros = torch.zeros((), dtype=empty.dtype, device="cpu").expand(empty.shape)
            setattr(module, attribute, nn.Parameter(zeros, requires_grad=False))

    def stop(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(*args, *kwargs.values())

    model.get_submodule(name)[0].register_forward_pre_hook(stop, with_kwargs=True)
    embedded = torch.zeros(1, 3, model.get_input_embeddings().weight.shape[1], device="cpu")
    try:
        model.eval()(inputs_embeds=embedded, position_ids=torch.tensor([[0, 1, 0]]), use_cache=False)
    except _Reached as reached:
        masks = [one for one in reached.args if isinstance(one, Tensor) and one.shape == (1, 1, 3, 3)]
        return any(bool(mask[0, 0, 2, 1] != mask[0, 0, 2, 2]) for mask in masks)
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
        pass  # A class that cannot be called like this is taken not to separate them.
    return False


class TransformersDecoding:
    """A model as `accel.models.generate` needs it."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        self._model, self._accepted = model, inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        # For the whole batch (None) or for one row: its cache, and how many tokens that holds.
        self._caches: dict[int | None, tuple[object, int]] = {}
        stops = getattr(config, "eos_token_id", None)
        self.stops: list[int] = stops if isinstance(stops, list) else [] if stops is None else [stops]
        start = getattr(config, "bos_token_id", None)
        self.start: int | None = next(iter(self.stops), None) if start is None else start
        self.vocab_size: int = config.vocab_size
        self.window: int | None = max(getattr(config, "max_position_embeddings", None) or 0, 0) or None

    def next_logits(self, ids: Tensor, mask: Tensor | None, cached: bool) -> Tensor:
        if mask is None:
            return self._unpadded(None, ids, cached)
        # Row by row, because left padding changes the results of classes that count positions from column 0.
        return torch.cat([self._unpadded(row, ids[row, mask[row]][None], cached) for row in range(len(ids))])

    def _unpadded(self, row: int | None, ids: Tensor, cached: bool) -> Tensor:
        cache, seen = self._caches.get(row, (None, 0)) if cached else (None, 0)
        optional = {"logits_to_keep": 1, self._cache_name: cache}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        outputs = self._model(input_ids=ids[:, seen:], use_cache=cached, return_dict=True, **inputs)
        cache = next((outputs[name] for name in _CACHE_NAMES if name in outputs), None)
        if self._cache_name and cache is not None:
            self._caches[row] = cache, ids.shape[1]
        return outputs["logits"][:, -1]
