"""Building a model of one of accel's own families: whole, as a skeleton, or a part at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from accel.backends.ranks import current_ranks
from accel.backends.reporting import print_rank_0, see_memory_usage
from accel.checkpoint import Checkpoint
from accel.errors import ModelError
from accel.models.auto import causal
from accel.models.auto.builder import TransformersBuilder
from accel.models.auto.config import TransformersConfig
from accel.models.base_builder import BaseBuilder
from accel.models.config import ModelConfig, ModelOptions, make_config
from accel.models.families import TRANSFORMERS, family_of
from accel.models.huggingface.files import Files
from accel.models.huggingface.reading import FamilyWeights, NotCoveredError
from accel.models.initial import PROMPT, initial_weight
from accel.models.lora import rank_and_alpha
from accel.models.transformer import Transformer
from accel.models.weights import Weights, Without
from accel.plan.settings import Settings
from accel.plan.spelling import names_keywords

# Pretrained models allow rows that few machines can train on.
_LONGEST_DEFAULT_ROW = 1024


class ModelBuilder(BaseBuilder[ModelConfig, Transformer]):
    """A `verbose` one reports the memory in use before and after it builds a whole model."""

    def __init__(
        self, config: ModelConfig, sources: Sequence[Weights] = (), *, verbose: bool = False
    ) -> None:
        super().__init__(config, sources)
        self.verbose = verbose

    def __call__(self) -> Transformer:
        if self.verbose:
            see_memory_usage("before building the model")
        model = super().__call__()
        if self.verbose:
            see_memory_usage("after building the model")
        return model

    def _lay_out(self) -> Transformer:
        build = family_of(self.config.family).build
        with torch.device("meta"):
            return build(self.config)

    def _initial(self, name: str, shape: torch.Size) -> Tensor:
        ids, count = self.config.soft_prompt_ids, self.config.soft_prompt
        if name == PROMPT and ids:
            return self.weight("embedding.tokens.weight")[list(ids * count)[:count]]
        return initial_weight(self.config, name, shape)

    def _open_folder(self, name: str) -> Weights:
        return FamilyWeights(Files(name))

    def _fresh_heads(self, unstored: list[str]) -> str | None:
        modules = dict.fromkeys(name.partition(".")[0] for name in unstored if name != PROMPT)
        # Unstored blocks are those of a soft prompt or adapters that were trained on random weights.
        if not modules or "blocks" in modules:
            return None
        return f"{' or '.join(modules)} for this {self.config.task} task"


AnyBuilder = ModelBuilder | TransformersBuilder


class Changes(TypedDict, total=False):
    """What may differ between a pretrained model and one that starts from it."""

    task: str | None
    labels: int | Sequence[str] | None
    seq_len: int | None
    dropout: float | None
    soft_prompt: int
    soft_prompt_ids: Sequence[int]
    pad_id: int | None
    eos_id: int | None
    seed: int | None
    lora: int
    lora_alpha: float | None


@names_keywords(model="family")
def build_model(family: str, preset: str | None = None, **options: Unpack[ModelOptions]) -> Transformer:
    """A freshly initialised model of one of accel's own families, whole and on the host.

    Args:
        family: `gpt2`, `neox`, `internlm` or `bert`.
        preset: A named size, such as `GPT2_1B`.
        options: Fields of `ModelConfig`, such as `task`, `layers` and `seed`. They win over the preset.

    Example:
        ```python
        model = accel.models.build_model("neox", layers=6, hidden=512, heads=8, vocab_size=8000)
        ```
    """
    return ModelBuilder(make_config(family, preset, **options))()


@names_keywords(model="family")
def build_transformer_model(
    family: str, preset: str, **options: Unpack[ModelOptions]
) -> tuple[ModelBuilder, int]:
    """A builder for `accel.prepare`, with which each rank makes only its part, and the model's row length.

    Rank 0 prints the model's sizes. Calling the builder gives the whole model.

    Args:
        family: `gpt2`, `neox`, `internlm` or `bert`.
        preset: A named size, such as `GPT2_1B`.
        options: Fields of `ModelConfig`. They win over the preset.

    Example:
        ```python
        builder, seq_len = accel.models.build_transformer_model("gpt2", "GPT3_18B")
        engine = accel.prepare(builder, zero=3)
        ```
    """
    builder = ModelBuilder(make_config(family, preset, **options), verbose=True)
    count = sum(shape.numel() for shape in builder.shapes.values())
    print_rank_0(f"{builder.config}; {count:,} parameters")
    return builder, builder.config.seq_len


@names_keywords()
def from_pretrained(source: str | os.PathLike[str], **options: Unpack[Changes]) -> Transformer:
    """Load a Hugging Face model into one of accel's own families, whole and in eval mode.

    It does not need Transformers. For any other model, and to load by shard, see `from_transformers`.

    Args:
        source: A folder with `config.json` and safetensors files, or a name on the Hugging Face hub.
        options: Changes to the model, with the meanings that they have in `ModelConfig`: `task`, `labels`,
            `seq_len`, `dropout`, `soft_prompt`, `soft_prompt_ids`, `pad_id`, `eos_id`, `seed`, `lora` and
            `lora_alpha`. A head that the folder lacks starts from the seed, with a warning.

    Example:
        ```python
        model = accel.models.from_pretrained("google-bert/bert-base-uncased", task="classify", labels=3)
        ```
    """
    return adapt(pretrained_builder(source), **options)().eval()


def pretrained_builder(source: str | os.PathLike[str]) -> ModelBuilder:
    """A Hugging Face folder or name as it was saved. Its weights are fetched when first needed."""
    weights = FamilyWeights(Files(source))
    return ModelBuilder(weights.config, [weights])


def open_pretrained(source: str | os.PathLike[str], model: str | None = None) -> AnyBuilder:
    """In the family that covers it, or as Transformers' class if none does or `model` asks for that."""
    if model == TRANSFORMERS:
        return causal.open_causal_lm(source)
    try:
        return pretrained_builder(source)
    except NotCoveredError as error:
        return causal.open_causal_lm(source, why_not_ours=error.reason)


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
    changes: dict[str, object] = {
        "task": task,
        "labels": labels,
        "seq_len": seq_len,
        "pad_id": pad_id,
        "eos_id": eos_id,
        "seed": seed,
    }
    changes["lora"], changes["lora_alpha"] = rank_and_alpha(old, lora, lora_alpha)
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
    start: AnyBuilder | None = None,
) -> AnyBuilder:
    """The model that `settings` describe, for a tokenizer of `vocab_size` (None: the model's own).

    `encode` tokenises --soft-prompt-init. `start` holds the weights of --from where that is a run folder.
    """
    changes: Changes = {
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
        fresh = {**sizes, **changes, "task": task, "seq_len": settings.seq_len, "vocab_size": vocab_size}
        return ModelBuilder(make_config(settings.model, settings.preset, **fresh))

    start = start or open_pretrained(str(settings.from_), settings.model)
    old = start.config
    # The default cannot be told from no --model at all.
    asked = {
        **sizes,
        "preset": settings.preset,
        "model": None if settings.model == Settings.model else settings.model,
    }
    actual = {**old.sizes, "preset": None, "model": old.family}
    for name, value in asked.items():
        if value is not None and value != actual[name]:
            flag = f"--{name.replace('_', '-')}"
            raise ModelError(f"{flag} {value} cannot apply to {settings.from_}, which is {old}. Drop {flag}.")
    if vocab_size is not None and vocab_size > old.vocab_size:
        raise ModelError(
            f"The tokenizer has {vocab_size} tokens and {settings.from_} has only {old.vocab_size}. "
            "Drop --tokenizer, to use the model's own."
        )
    longest = old.seq_len or old.max_positions or _LONGEST_DEFAULT_ROW
    seq_len = settings.seq_len or min(longest, _LONGEST_DEFAULT_ROW)
    if isinstance(start, TransformersBuilder):
        return causal.adapt(start, settings, seq_len=seq_len, eos_id=eos_id)
    changes["task"], changes["seq_len"] = task or family_of(old.family).tasks[0], seq_len
    return adapt(start, **changes)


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


def builder_from_checkpoint(config: ModelConfig | TransformersConfig, checkpoint: Checkpoint) -> AnyBuilder:
    """The model of a run, from the config that its checkpoint describes."""
    empty = ModelBuilder(config) if isinstance(config, ModelConfig) else TransformersBuilder(config)
    return empty.with_checkpoint(checkpoint)


def config_from_json(stored: Mapping[str, Any]) -> ModelConfig | TransformersConfig:
    return (TransformersConfig if stored.get("family") == TRANSFORMERS else ModelConfig).from_json(stored)
