"""One of Transformers' causal language models as the model of `accel train`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from accel.errors import ModelError
from accel.models.auto import calling, library, structure
from accel.models.auto.builder import TransformersBuilder
from accel.models.auto.config import TransformersConfig, check_saved, read_config, saving_class
from accel.models.auto.reading import TransformersWeights
from accel.models.huggingface.files import Files
from accel.models.lora import rank_and_alpha

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from accel.plan.settings import Settings


def open_causal_lm(source: str | os.PathLike[str], why_not_ours: str | None = None) -> TransformersBuilder:
    """`why_not_ours` says what keeps accel's own families from covering the model."""
    files = Files(source)
    purpose = (
        f"{files.name} is outside accel's own families: {why_not_ours} It" if why_not_ours else files.name
    )
    transformers = library.load_transformers(purpose)
    saved = check_saved(files)
    if _may_be_causal(library.parse_config(saved, {})):
        config = read_config(files, saved, transformers.AutoModelForCausalLM, {})
        if _attends_causally(config):
            return TransformersBuilder(config, [TransformersWeights(files, config)])
    ours = f" accel's own families do not cover it either: {why_not_ours}" if why_not_ours else ""
    raise ModelError(
        f"{files.name} holds a {saving_class(saved) or saved['model_type']}, which is not a causal language "
        f"model as it is configured.{ours} Train it in a script, from accel.models.from_transformers."
    )


def adapt(
    start: TransformersBuilder, settings: Settings, *, seq_len: int, eos_id: int | None
) -> TransformersBuilder:
    """`start`'s weights in the model that the settings of `accel train` describe."""
    old = start.config
    _refuse_what_cannot_work(old, settings, seq_len)
    lora, lora_alpha = rank_and_alpha(old, settings.lora, settings.lora_alpha)
    config = replace(
        old,
        seq_len=seq_len,
        dropout=settings.dropout or 0.0,
        eos_id=old.eos_id if eos_id is None else eos_id,
        # Frozen weights that were never stored come from the seed.
        seed=old.seed if old.is_partly_frozen and old.seed is not None else settings.seed,
        lora=lora,
        lora_alpha=lora_alpha,
    )
    if settings.dropout and not config.dropout_keys:
        raise ModelError(f"{old.class_name} has no dropout. Drop --dropout.")
    return TransformersBuilder(config, start.sources)


def _refuse_what_cannot_work(config: TransformersConfig, settings: Settings, seq_len: int) -> None:
    model = f"{settings.from_} runs as Transformers' {config.class_name}"
    if settings.task not in (None, "lm", "chat"):
        raise ModelError(
            f"{model}, which accel train teaches --task lm or chat, and not {settings.task}. For another "
            "head, write a script with accel.models.from_transformers."
        )
    if settings.soft_prompt:
        raise ModelError(f"{model}, which has no place for --soft-prompt. Use --lora 8 to train few weights.")
    if config.max_positions and seq_len > config.max_positions:
        raise ModelError(
            f"Rows of {seq_len} tokens exceed the model's {config.max_positions} positions. "
            f"Use --seq-len {config.max_positions} or less."
        )
    if settings.lora > (hidden := config.size("hidden_size") or settings.lora):
        raise ModelError(f"--lora {settings.lora} is above the model's width, {hidden}. Try --lora 8.")
    if settings.separate_documents and not calling.separates_documents(config):
        raise ModelError(
            f"{model}, whose layers would still see across the end of a document. Drop --separate-documents."
        )


def _may_be_causal(config: PreTrainedConfig) -> bool:
    """Transformers also has causal classes for encoders, and for the decoder half of a translation model."""
    transformers, text = library.load_transformers(), config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    sees_ahead = getattr(text, "use_bidirectional_attention", False) in (True, "all")
    return getattr(text, "is_causal", True) and getattr(text, "attn_type", None) != "bi" and not sees_ahead


def _attends_causally(config: TransformersConfig) -> bool:
    """By what its attention layers declare, where they declare it."""
    model = config.lay_out()
    blocks = model.get_submodule(structure.blocks_name(model) or "")
    declared = [vars(module)["is_causal"] for module in blocks.modules() if "is_causal" in vars(module)]
    return any(declared) or not declared
