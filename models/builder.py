"""Building a model whole, as a skeleton, or one weight at a time."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accel.backends.ranks import current_ranks
from accel.backends.reporting import print_rank_0, see_memory_usage
from accel.checkpoint.region import Region
from accel.errors import ModelError
from accel.models.bert import Bert
from accel.models.config import TASKS, ModelConfig, make_config
from accel.models.gpt2 import GPT2
from accel.models.huggingface.reading import Pretrained
from accel.models.internlm import InternLM
from accel.models.lora import base_name, is_adapter, load_peft
from accel.models.neox import NeoX
from accel.models.transformer import Transformer, full_shape
from accel.models.weights import PROMPT, Saved, Weights, Without, initial_weight, reopen
from accel.parallel.inferred import spec_of
from accel.parallel.spec import ModelSpec

if TYPE_CHECKING:
    from accel.checkpoint import Checkpoint
    from accel.plan.settings import Settings

_FAMILIES: dict[str, Callable[[ModelConfig], Transformer]] = {
    "gpt2": GPT2,
    "neox": NeoX,
    "internlm": InternLM,
    "bert": Bert,
}
# Pretrained models allow rows that few machines can train on.
_LONGEST_DEFAULT_ROW = 1024


class ModelBuilder:
    """Call it for a model. Each weight comes from the first source that has it, else from (seed, name)."""

    def __init__(
        self, config: ModelConfig, sources: Sequence[Weights] = (), *, verbose: bool = False
    ) -> None:
        self.config = config
        self.sources = tuple(sources)
        self.verbose = verbose
        self._shapes: dict[str, torch.Size] = {}
        self._has_warned = False

    def __call__(self) -> Transformer:
        """The whole model on the host; under `torch.device("meta")`, its skeleton."""
        if self.verbose:
            see_memory_usage("before building the model")
        model = self.skeleton()
        if not torch.empty(0).is_meta:
            real = {
                empty: nn.Parameter(self.weight(name), empty.requires_grad)
                for name, empty in model.named_parameters()
            }
            for module in model.modules():
                for name, empty in list(module.named_parameters(recurse=False)):
                    setattr(module, name, real[empty])
        if self.verbose:
            see_memory_usage("after building the model")
        return model

    def skeleton(self) -> Transformer:
        if self.config.lora:
            load_peft()  # Not under the meta device, where the tensors of its imports would have no values.
        with torch.device("meta"):
            model = _FAMILIES[self.config.family](self.config)
        # Noted now, so that `weight` builds no module: an engine may call it where modules get partitioned.
        self._shapes = {name: full_shape(parameter) for name, parameter in model.named_parameters()}
        return model

    def with_seed(self, seed: int) -> ModelBuilder:
        """The same builder with this seed, unless it was given its own."""
        if self.config.seed is not None:
            return self
        return ModelBuilder(replace(self.config, seed=seed), self.sources, verbose=self.verbose)

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """Of every parameter, a tied one under its first name only."""
        if not self._shapes:
            self.skeleton()
        return self._shapes

    def unstored(self) -> list[str]:
        """The parameters that no source has."""
        return [name for name in self.shapes if self._source_of(name) is None]

    def weight(self, name: str) -> Tensor:
        """One whole fp32 tensor on the host."""
        if name == "head.weight" and self.config.tied and self.config.predicts_tokens:
            name = "embedding.tokens.weight"
        if name not in self.shapes:
            raise ModelError(f"The model has no parameter {name!r}.")
        shape = self.shapes[name]
        self._warn_of_fresh_heads()
        with torch.device("cpu"):
            source = self._source_of(name)
            value = (
                self._initial(base_name(name), shape) if source is None else source.weight(base_name(name))
            )
        if value.shape != shape:
            raise ModelError(
                f"The stored {name} has shape {list(value.shape)}, and this model needs {list(shape)}. "
                "The weights belong to a model of other sizes: restore the config they were saved with."
            )
        return value.float().contiguous()

    def spec_of(self, skeleton: nn.Module) -> ModelSpec:
        return spec_of(skeleton)

    def part(self, name: str, region: Region) -> Tensor:
        return region.cut(self.weight(name))

    def frozen_digest(self) -> str | None:
        """Of the stored weights that a soft prompt or LoRA needs, and that its checkpoints leave out."""
        if not self.config.is_partly_frozen:
            return None
        digest, unstored = hashlib.sha256(), self.unstored()
        for name, parameter in self.skeleton().named_parameters():
            if not parameter.requires_grad and name not in unstored:
                digest.update(self.weight(name).flatten().numpy().data)
        return digest.hexdigest()

    def _source_of(self, name: str) -> Weights | None:
        return next((source for source in self.sources if source.provides(base_name(name))), None)

    def _warn_of_fresh_heads(self) -> None:
        """At the first weight and no sooner, since telling needs the stored weights downloaded."""
        if self._has_warned or not self.sources:
            return
        fresh = dict.fromkeys(
            name.partition(".")[0] for name in self.unstored() if name != PROMPT and not is_adapter(name)
        )
        self._has_warned = True
        if fresh and "blocks" not in fresh and current_ranks().rank == 0:
            warnings.warn(
                f"{self.config.origins[0]} has no {' or '.join(fresh)} for this {self.config.task} task, so "
                "those weights are freshly initialised. Train the model before relying on its outputs.",
                stacklevel=2,
            )

    def _initial(self, name: str, shape: torch.Size) -> Tensor:
        ids, count = self.config.soft_prompt_ids, self.config.soft_prompt
        if name == PROMPT and ids:
            return self.weight("embedding.tokens.weight")[list(ids * count)[:count]]
        return initial_weight(self.config, name, shape)


def build_model(family: str, preset: str | None = None, **options: Any) -> Transformer:
    """A freshly initialised model. `options` are fields of `ModelConfig`, such as task, layers and seed."""
    return ModelBuilder(make_config(family, preset, **options))()


def build_transformer_model(family: str, preset: str, **options: Any) -> tuple[ModelBuilder, int]:
    """A function that builds the model, for `accel.prepare`, and its row length. Rank 0 reports the build."""
    builder = ModelBuilder(make_config(family, preset, **options), verbose=True)
    count = sum(shape.numel() for shape in builder.shapes.values())
    print_rank_0(f"{builder.config}; {count:,} parameters")
    return builder, builder.config.seq_len


def pretrained_builder(source: str | os.PathLike[str]) -> ModelBuilder:
    """A Hugging Face folder or name as it was saved. Its weights are fetched when first needed."""
    pretrained = Pretrained(source)
    return ModelBuilder(pretrained.config, [pretrained])


def from_pretrained(source: str | os.PathLike[str], **options: Any) -> Transformer:
    """Load a Hugging Face folder or name, in eval mode. `options` are those of `adapt`."""
    return adapt(pretrained_builder(source), **options)().eval()


def adapt(
    start: ModelBuilder,
    *,
    task: str | None = None,
    labels: int | Sequence[str] | None = None,
    seq_len: int | None = None,
    dropout: float | None = None,
    soft_prompt: int = 0,
    soft_prompt_ids: Sequence[int] = (),
    pad_id: int | None = None,
    eos_id: int | None = None,
    seed: int | None = None,
    lora: int = 0,
    lora_alpha: float | None = None,
) -> ModelBuilder:
    """`start`'s weights under another task, other labels, a new soft prompt or low-rank adapters."""
    old = start.config
    labels = None if labels == len(old.labels) else labels
    changes = {
        "task": task,
        "labels": labels,
        "seq_len": seq_len,
        "pad_id": pad_id,
        "eos_id": eos_id,
        "seed": seed,
        "lora": lora or None,
        "lora_alpha": lora_alpha,
    }
    if old.lora and (lora or old.lora, lora_alpha or old.lora_alpha) != (old.lora, old.lora_alpha):
        raise ModelError(
            f"The model already has adapters of rank {old.lora} and alpha {old.lora_alpha:g}. Drop --lora "
            "and --lora-alpha to train those, or start from its `accel export --merge`."
        )
    values: dict[str, Any] = vars(old) | {"labels": old.labels or None}
    values |= {name: value for name, value in changes.items() if value is not None}
    if dropout is not None:
        values |= dict.fromkeys(("attention_dropout", "embedding_dropout", "classifier_dropout"))
        values["dropout"] = dropout
    stale: tuple[str, ...] = ()
    if soft_prompt and (soft_prompt != old.soft_prompt or soft_prompt_ids):
        values |= {"soft_prompt": soft_prompt, "soft_prompt_ids": soft_prompt_ids}
        stale += (PROMPT,)
    if old.is_partly_frozen and old.seed is not None:
        values["seed"] = old.seed  # Frozen weights that were never stored come from it.
    config = make_config(**values)
    if config.labels != old.labels:
        stale += ("classifier",)
    return ModelBuilder(config, [Without(source, stale) for source in start.sources])


def model_builder(
    settings: Settings,
    *,
    vocab_size: int | None,
    labels: int | Sequence[str] | None = None,
    pad_id: int | None = None,
    eos_id: int | None = None,
    encode: Callable[[str], Sequence[int]] | None = None,
    start: ModelBuilder | None = None,
) -> ModelBuilder:
    """The model that `settings` describe, for a tokenizer of `vocab_size` (None: the model's own).

    `encode` tokenises --soft-prompt-init. `start` holds the weights of --from where that is a run folder.
    """
    shared: dict[str, Any] = {
        "labels": labels,
        "dropout": settings.dropout or 0.0,
        "soft_prompt": settings.soft_prompt,
        "soft_prompt_ids": _prompt_ids(settings, encode, has_tokenizer=vocab_size is not None),
        "pad_id": pad_id,
        "eos_id": eos_id,
        "seed": settings.seed,
        "lora": settings.lora,
        "lora_alpha": settings.lora_alpha,
    }
    if settings.lora_alpha and not (settings.lora or (start and start.config.lora)):
        raise ModelError("--lora-alpha scales low-rank adapters, and there are none. Add --lora RANK.")
    task = "lm" if settings.task == "chat" else settings.task
    sizes = {name: getattr(settings, name) for name in ("layers", "hidden", "heads", "kv_heads")}
    if start is None and settings.from_ is None:
        shared |= {"task": task, "seq_len": settings.seq_len, "vocab_size": vocab_size}
        return ModelBuilder(make_config(settings.model, settings.preset, **sizes, **shared))

    start = start or pretrained_builder(str(settings.from_))
    old = start.config
    # gpt2 is the default, so it cannot be told from no --model at all.
    asked = {
        **sizes,
        "preset": settings.preset,
        "model": None if settings.model == "gpt2" else settings.model,
    }
    actual = {**vars(old), "preset": None, "model": old.family}
    for name, value in asked.items():
        if value is not None and value != actual[name]:
            flag = f"--{name.replace('_', '-')}"
            raise ModelError(f"{flag} {value} cannot apply to {settings.from_}, which is {old}. Drop {flag}.")
    if vocab_size is not None and vocab_size > old.vocab_size:
        raise ModelError(
            f"The tokenizer has {vocab_size} tokens and {settings.from_} has only {old.vocab_size}. "
            "Drop --tokenizer, to use the model's own."
        )
    seq_len = settings.seq_len or min(old.seq_len, _LONGEST_DEFAULT_ROW)
    return adapt(start, task=task or TASKS[old.family][0], seq_len=seq_len, **shared)


def _prompt_ids(
    settings: Settings, encode: Callable[[str], Sequence[int]] | None, has_tokenizer: bool
) -> tuple[int, ...]:
    if settings.soft_prompt_init is None:
        return ()
    if not settings.soft_prompt:
        raise ModelError("--soft-prompt-init starts a soft prompt, and there is none. Add --soft-prompt N.")
    if encode is None and not has_tokenizer:
        return ()  # A plan without data needs only the prompt's size.
    ids = tuple(map(int, encode(settings.soft_prompt_init))) if encode else ()
    if not ids:
        raise ModelError(f"--soft-prompt-init {settings.soft_prompt_init!r} gives no tokens. Give a text.")
    if len(ids) > settings.soft_prompt and current_ranks().rank == 0:
        warnings.warn(
            f"--soft-prompt-init gives {len(ids)} tokens, of which the first {settings.soft_prompt} start "
            f"the prompt. --soft-prompt {len(ids)} would use them all.",
            stacklevel=2,
        )
    return ids[: settings.soft_prompt]


def builder_from_checkpoint(config: ModelConfig, checkpoint: Checkpoint) -> ModelBuilder:
    """The model of a run. Frozen weights that the checkpoint left out come from where the run found them."""
    here = str(Path(checkpoint.path).resolve())
    builder = ModelBuilder(replace(config, origins=(here,)), [Saved(checkpoint)])
    skeleton, missing = builder.skeleton(), builder.unstored()
    if lost := [name for name in missing if skeleton.get_parameter(name).requires_grad]:
        raise ModelError(f"{here} has no {lost[0]}, so it is not a checkpoint of this model ({config}).")
    if not missing:
        return builder
    # `here` is no origin: whatever starts from this builder trains, and so stores, all that it holds.
    return ModelBuilder(config, [*builder.sources, *(reopen(origin) for origin in config.origins)])
