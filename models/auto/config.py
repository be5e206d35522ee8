"""Everything that defines a model of one of Transformers' classes, as plain data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from accel.backends.ranks import current_ranks
from accel.errors import ModelError
from accel.models.auto import library
from accel.models.config import MAX_LAYERS
from accel.models.families import TRANSFORMERS
from accel.models.huggingface.files import CONFIG, Files

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Keys that name code, kernels on the hub or further files. The model computes the same without them.
_NOT_OBEYED = re.compile(
    r"auto_map|custom_pipelines|configuration_files|fusion_config|_?(attn|experts)_implementation(_\w+)?"
)
_DROPOUT = re.compile(r"\w*(dropout(_prob|_rate)?|pdrop)")


@dataclass(frozen=True)
class TransformersConfig:
    """The counterpart of `ModelConfig`. The fields that the two share mean the same."""

    class_name: str
    # The contents of config.json, and the user's changes to them.
    saved: Mapping[str, Any]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # None where the rows' length is not known.
    seq_len: int | None = None
    # None keeps the model's own rates, or its own end-of-text tokens.
    dropout: float | None = None
    eos_id: int | None = None
    origins: tuple[str, ...] = ()
    seed: int | None = None
    lora: int = 0
    lora_alpha: float = 0.0

    family = TRANSFORMERS
    # The commands take only causal language models.
    task = "lm"
    soft_prompt = 0

    @cached_property
    def parsed(self) -> PreTrainedConfig:
        """Transformers' config object."""
        config = library.parse_config(_without_code(self.saved), self.overrides)
        config.name_or_path = self.origins[0] if self.origins else ""
        text = config.get_text_config()
        for key in _dropout_keys(text) if self.dropout is not None else ():
            setattr(text, key, float(self.dropout or 0))
        if self.eos_id is not None:
            stops = getattr(text, "eos_token_id", None)
            others = [token for token in stops if token != self.eos_id] if isinstance(stops, list) else []
            text.eos_token_id = [self.eos_id, *others] if others else self.eos_id
        return config

    def lay_out(self) -> PreTrainedModel:
        """The model without adapters, with all its tensors on the meta device."""
        model_class = library.find_class(self.class_name)
        if model_class is None:
            raise ModelError(f"This release of Transformers has no {self.class_name[:80]}. Upgrade it.")
        return library.lay_out(model_class, self.parsed)

    def size(self, *keys: str) -> int | None:
        """The first of these options that the language model has as a positive whole number."""
        text = self.parsed.get_text_config()
        # Not getattr: a config may refuse to give one value for an option that varies between layers.
        values = (vars(text).get(text.attribute_map.get(key, key)) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)

    @property
    def sizes(self) -> dict[str, int | None]:
        """Those that have flags of their own."""
        return {
            "layers": self.size("num_hidden_layers"),
            "hidden": self.size("hidden_size"),
            "heads": self.size("num_attention_heads"),
            "kv_heads": self.size("num_key_value_heads", "num_attention_heads"),
        }

    @property
    def dropout_keys(self) -> list[str]:
        return _dropout_keys(self.parsed.get_text_config())

    @property
    def vocab_size(self) -> int:
        return self.size("vocab_size") or 0

    @property
    def max_positions(self) -> int | None:
        return self.size("max_position_embeddings", "max_seq_len", "max_target_positions")

    @property
    def is_partly_frozen(self) -> bool:
        return bool(self.lora)

    def to_json(self) -> dict[str, Any]:
        return {"family": self.family, **asdict(self), "origins": list(self.origins)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TransformersConfig:
        values = {key: value for key, value in stored.items() if key != "family"}
        try:
            # A checkpoint's overrides are no more to be trusted than its config.
            values["overrides"] = _without_code(values["overrides"])
            values["origins"] = tuple(values["origins"])
            return cls(**values)
        except (TypeError, KeyError, AttributeError) as error:
            raise ModelError(
                f"The saved model description cannot be read ({error}). Use the accel version that wrote it."
            ) from error

    def __str__(self) -> str:
        sizes = {
            "{} layers": self.size("num_hidden_layers"),
            "hidden {}": self.size("hidden_size"),
            "{} heads": self.size("num_attention_heads"),
            "seq_len {}": self.seq_len,
            "vocabulary {}": self.size("vocab_size"),
            "dropout {:g}": self.dropout,
            "LoRA of rank {}": self.lora or None,
        }
        known = (text.format(value) for text, value in sizes.items() if value is not None)
        return f"Transformers' {self.class_name}: {', '.join(known)}"


def check_saved(files: Files) -> dict[str, Any]:
    """The contents of config.json, less whatever names code. Refuses what must not reach Transformers."""
    saved = files.config()
    try:
        _check(saved, files.name)
    except ModelError as error:
        raise ModelError(f"{files.name}/{CONFIG}: {error}") from error
    return _without_code(saved)


def read_config(
    files: Files, saved: Mapping[str, Any], model_class: type | None, overrides: Mapping[str, Any]
) -> TransformersConfig:
    """`saved` is from `check_saved`. Without a `model_class`, the class that saved the folder is used."""
    model_class = model_class or library.find_class(saving_class(saved))
    if model_class is None:
        raise ModelError(
            f"{files.name}/{CONFIG} names no class of Transformers in its architectures. Give one, such as "
            "transformers.AutoModelForCausalLM, as model_class."
        )
    built = type(library.lay_out(model_class, library.parse_config(saved, overrides)))
    if library.find_class(built.__name__) is not built:
        raise ModelError(
            f"{built.__name__} is not one of Transformers' classes. Load it yourself, and give the model to "
            "accel.prepare."
        )
    return TransformersConfig(built.__name__, saved, deepcopy(dict(overrides)), origins=(files.name,))


def saving_class(saved: Mapping[str, Any]) -> str:
    """The name of the class that wrote a config, or "" where it does not say."""
    names = saved.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _check(saved: Mapping[str, Any], name: str) -> None:
    transformers, model_type = library.load_transformers(), saved.get("model_type")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    saver = library.find_class(saving_class(saved))
    if saved.get("auto_map") and not (is_known and saver):
        raise ModelError(
            "the model is defined by its own code (auto_map), which accel never runs. If you trust it, load "
            "it in a script with Transformers' trust_remote_code=True, and give the model to accel.prepare."
        )
    if not is_known:
        raise ModelError(
            f"Transformers {transformers.__version__} has no model_type {str(model_type)[:80]!r}. "
            "Upgrade it with: pip install --upgrade transformers"
        )
    for part in (saved, *(value for value in saved.values() if isinstance(value, dict))):
        if part.get("quantization_config"):
            raise ModelError("the weights are quantised (quantization_config). Use the unquantised model.")
        if type(layers := part.get("num_hidden_layers")) is int and layers > MAX_LAYERS:
            raise ModelError(f"{layers} layers are past the limit of {MAX_LAYERS}. Use fewer.")
    if saved.get("auto_map") and current_ranks().rank == 0:
        warnings.warn(
            f"{name} comes with code of its own, which is not run. Transformers' {saving_class(saved)} is "
            "used in its place.",
            stacklevel=2,
        )


def _dropout_keys(config: PreTrainedConfig) -> list[str]:
    return [
        key for key, value in vars(config).items() if _DROPOUT.fullmatch(key) and type(value) in (int, float)
    ]


def _without_code(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in saved.items()
        if not _NOT_OBEYED.fullmatch(str(key))
    }
