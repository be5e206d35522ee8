"""Everything that defines a model, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from accel.errors import ModelError, suggest
from accel.models.presets import PUBLISHED, Sizes, model_config, preset_name

_DECODER_TASKS = ("lm", "classify", "regress")
# The first is the family's default.
TASKS = {
    "gpt2": _DECODER_TASKS,
    "neox": _DECODER_TASKS,
    "internlm": _DECODER_TASKS,
    "bert": ("mlm", "pretrain", "classify", "regress", "multitask"),
}
MAX_LAYERS = 4096

_DEFAULT_SIZES = Sizes(hidden=128, seq_len=128, layers=4, heads=4)
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"vocab_size": 50257, "gelu": "tanh"},
    "neox": {"vocab_size": 50304, "rotary_share": 0.25, "parallel_residual": True, "tied": False},
    "internlm": {"vocab_size": 103168, "rotary_share": 1.0, "norm_eps": 1e-6, "tied": False},
    "bert": {"vocab_size": 30522, "norm_eps": 1e-12},
}
_ALIASES = {"gpt": "gpt2", "gpt-2": "gpt2", "gpt-neox": "neox", "gpt_neox": "neox", "llama": "internlm"}


@dataclass(frozen=True)
class ModelConfig:
    """Make one with `make_config`, which knows each family's defaults."""

    family: str
    task: str
    vocab_size: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    # The length of a training row, and the longest input. They differ for a pretrained model.
    seq_len: int
    max_positions: int

    dropout: float = 0.0
    # None means the same as `dropout`.
    attention_dropout: float | None = None
    embedding_dropout: float | None = None
    classifier_dropout: float | None = None

    norm_eps: float = 1e-5
    # The approximation: "none" or "tanh".
    gelu: str = "none"
    attention_bias: bool = True
    parallel_residual: bool = False
    rotary_share: float = 0.0
    rotary_base: float = 10000.0
    token_types: int = 2
    tied: bool = True

    # The classes' names, in the order of their logits.
    labels: tuple[str, ...] = ()
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None

    soft_prompt: int = 0
    # Tokens whose embeddings start the prompt, repeated to fill it.
    soft_prompt_ids: tuple[int, ...] = ()

    # Where first weights come from: the first origin that has them (a checkpoint folder, or a Hugging Face
    # folder or name), else the seed. A soft prompt's checkpoint finds its frozen weights again by these.
    origins: tuple[str, ...] = ()
    seed: int | None = None

    # The rank of the low-rank adapters, whose product is scaled by lora_alpha / lora. 0 for none.
    lora: int = 0
    lora_alpha: float = 0.0

    def __post_init__(self) -> None:
        self._check_values()
        if self.task not in TASKS[family_name(self.family)]:
            others = [family for family, tasks in TASKS.items() if self.task in tasks]
            raise ModelError(
                f"{self.family} has no task {self.task!r}. Use one of {', '.join(TASKS[self.family])}"
                + (f", or --model {others[0]}." if others else ".")
            )
        if self.hidden % self.heads:
            raise ModelError(
                f"{self.heads} heads do not divide a width of {self.hidden}. "
                f"Use --hidden {_round_up(self.hidden, self.heads)}, or another --heads."
            )
        if self.kv_heads != self.heads and self.family != "internlm":
            raise ModelError(
                f"{self.family} has no grouped queries. Drop --kv-heads, or use --model internlm."
            )
        if self.heads % self.kv_heads:
            raise ModelError(f"--kv-heads {self.kv_heads} does not divide {self.heads} heads. Use a divisor.")
        # An odd count takes one more feature, as it does in Transformers.
        if self.rotary_share and not 0 < _round_up(self.rotary_size, 2) <= self.head_size:
            raise ModelError(
                f"Rotary positions turn pairs of features, and {self.rotary_share:g} of a head of "
                f"{self.head_size} is {self.rotary_size}. "
                f"Use --hidden {_round_up(self.hidden, 8 * self.heads)}, or fewer --heads."
            )
        if self.seq_len > self.max_positions:
            raise ModelError(
                f"Rows of {self.seq_len} tokens exceed the model's {self.max_positions} positions. "
                f"Use --seq-len {self.max_positions} or less."
            )
        if self.classifies and len(self.labels) < 2:
            raise ModelError(
                f"Classification needs two labels or more, and there is only {list(self.labels)}."
            )
        if self.lora and self.soft_prompt:
            raise ModelError("A model has a soft prompt or LoRA, not both. Drop --lora or --soft-prompt.")
        if self.lora > self.hidden:
            raise ModelError(f"--lora {self.lora} is above the model's width, {self.hidden}. Try --lora 8.")
        if len(self.soft_prompt_ids) > self.soft_prompt:
            raise ModelError(
                f"The text has {len(self.soft_prompt_ids)} tokens and the soft prompt {self.soft_prompt}. "
                f"Use --soft-prompt {len(self.soft_prompt_ids)}, or a shorter text."
            )
        if not all(0 <= token < self.vocab_size for token in self.soft_prompt_ids):
            raise ModelError(f"The soft prompt's tokens must be below the vocabulary's {self.vocab_size}.")

    def _check_values(self) -> None:
        for name in (
            "vocab_size",
            "layers",
            "hidden",
            "heads",
            "kv_heads",
            "mlp",
            "seq_len",
            "max_positions",
        ):
            _check_count(name, getattr(self, name))
        _check_count("token_types", self.token_types)
        _check_count("soft_prompt", self.soft_prompt, least=0)
        _check_count("lora", self.lora, least=0)
        if self.layers > MAX_LAYERS:
            raise ModelError(f"{self.layers} layers are past the limit of {MAX_LAYERS}. Use fewer.")
        for name in ("dropout", "attention_dropout", "embedding_dropout", "classifier_dropout"):
            rate = getattr(self, name)
            if (rate is not None or name == "dropout") and not (_is_number(rate) and 0 <= rate < 1):
                raise ModelError(f"{name} is a probability below 1, not {rate!r}.")
        for name in ("norm_eps", "rotary_share", "rotary_base", "lora_alpha"):
            if not (_is_number(value := getattr(self, name)) and value >= 0):
                raise ModelError(f"{name} is a number of at least 0, not {value!r}.")
        for name in ("attention_bias", "parallel_residual", "tied"):
            if not isinstance(getattr(self, name), bool):
                raise ModelError(f"{name} is true or false, not {getattr(self, name)!r}.")
        if self.gelu not in ("none", "tanh"):
            raise ModelError(f"gelu names the approximation, 'none' or 'tanh', not {self.gelu!r}.")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_share)

    @property
    def is_partly_frozen(self) -> bool:
        """Whether its checkpoints leave weights out, to be found again by `origins` and `seed`."""
        return bool(self.soft_prompt or self.lora)

    @property
    def predicts_tokens(self) -> bool:
        return self.task not in ("classify", "regress")

    @property
    def classifies(self) -> bool:
        return self.task in ("classify", "multitask")

    @property
    def regresses(self) -> bool:
        return self.task in ("regress", "multitask")

    @property
    def padding_id(self) -> int | None:
        """The end-of-text token stands in where there is no padding token."""
        return self.eos_id if self.pad_id is None else self.pad_id

    def dropout_of(self, place: str) -> float:
        """The rate in "attention", "embedding" or "classifier"."""
        rate = getattr(self, f"{place}_dropout")
        return self.dropout if rate is None else rate

    def to_json(self) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> ModelConfig:
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        try:
            return cls(**values)
        except TypeError as error:
            raise ModelError(
                f"The saved model description cannot be read ({error}). Use the accel version that wrote it."
            ) from error

    def __str__(self) -> str:
        grouped = f" ({self.kv_heads} for keys and values)" if self.kv_heads != self.heads else ""
        prompt = f", soft prompt {self.soft_prompt}" if self.soft_prompt else ""
        prompt += f", LoRA of rank {self.lora}" if self.lora else ""
        return (
            f"{self.family} for {self.task}: {self.layers} layers, hidden {self.hidden}, {self.heads} heads"
            f"{grouped}, MLP {self.mlp}, seq_len {self.seq_len}, vocabulary {self.vocab_size}, "
            f"dropout {self.dropout:g}{prompt}"
        )


def family_name(name: str) -> str:
    spelt = str(name).strip().lower()
    family = _ALIASES.get(spelt, spelt)
    if family not in TASKS:
        raise ModelError(f"Unknown model {name!r}.{suggest(spelt, TASKS)} Use one of {', '.join(TASKS)}.")
    return family


def make_config(family: str, preset: str | None = None, **options: Any) -> ModelConfig:
    """`options` (`ModelConfig`'s fields; None is unset) win over the preset, and it over the defaults."""
    family = family_name(family)
    known = [field.name for field in fields(ModelConfig)]
    for name in options:
        if name not in known:
            raise ModelError(f"A model has no option {name!r}.{suggest(name, known)}")
    given = {name: value for name, value in options.items() if value is not None}
    values: dict[str, Any] = {"family": family, "task": TASKS[family][0], **_FAMILY_DEFAULTS[family]}
    values |= (_DEFAULT_SIZES if preset is None else model_config(preset))._asdict()
    if preset is not None:
        values |= PUBLISHED.get(preset_name(preset), {})
        if values["family"] != family:
            raise ModelError(f"{preset} is a size of {values['family']}. Use --model {values['family']}.")
        if "hidden" in given:
            values.pop("mlp", None)
    values |= given
    for name in ("hidden", "heads"):
        _check_count(name, values[name])
    if values.get("lora"):
        values["lora_alpha"] = values.get("lora_alpha") or 2 * values["lora"]
    values.setdefault("kv_heads", values["heads"])
    values.setdefault("max_positions", values["seq_len"])
    values.setdefault("mlp", _mlp_size(family, values["hidden"], values["heads"]))
    labels = values.get("labels", 2) if values["task"] in ("classify", "multitask") else ()
    values["labels"] = tuple(map(str, range(labels) if isinstance(labels, int) else labels))
    values["soft_prompt_ids"] = tuple(map(int, values.get("soft_prompt_ids", ())))
    return ModelConfig(**values)


def _mlp_size(family: str, hidden: int, heads: int) -> int:
    if family != "internlm":
        return 4 * hidden
    # Three matrices at two thirds of the width cost what two do. Whatever divides the heads divides this.
    return _round_up(8 * hidden // 3, math.lcm(256 if hidden >= 1024 else 8, heads))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def _check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**28:
        raise ModelError(f"{name} is a whole number from {least} to {2**28 - 1}, not {value!r}.")
