"""Everything that defines a model, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, TypedDict

from accel.errors import ModelError, suggest
from accel.models.families import all_families, family_name, family_of
from accel.models.presets import Sizes, find_preset

MAX_LAYERS = 4096

_DEFAULT_SIZES = Sizes(hidden=128, seq_len=128, layers=4, heads=4)


@dataclass(frozen=True)
class ModelConfig:
    """Everything that defines a model of one of accel's own families. A model has it as `model.config`.

    Its fields are the options of `build_model`, which fills in each family's defaults.

    Args:
        family: `gpt2`, `neox`, `internlm` or `bert`.
        task: What its heads predict, such as `lm`, `mlm` or `classify`.
        vocab_size: The number of tokens.
        layers: The number of blocks.
        hidden: The model's width.
        heads: The number of attention heads.
        kv_heads: The number of key and value heads, which is smaller for grouped queries.
        mlp: The width inside each MLP.
        seq_len: The length of a training row.
        max_positions: The length of the longest input. A pretrained model's may exceed `seq_len`.
        dropout: The dropout probability.
        attention_dropout: That of the attention weights. None means the same as `dropout`.
        embedding_dropout: That of the embedding, likewise.
        classifier_dropout: That before BERT's classifier, likewise.
        norm_eps: What the norms add to the variance.
        gelu: The approximation of GELU: `none` or `tanh`.
        attention_bias: Whether attention's linear layers have biases.
        parallel_residual: Whether attention and the MLP both read the block's input, as in GPT-NeoX.
        rotary_share: The share of each head that rotary positions turn. With 0, positions are learned.
        rotary_base: The base of the rotary frequencies.
        token_types: The number of BERT's token types.
        tied: Whether the vocabulary head shares the embedding's matrix.
        labels: The classes' names, in the order of their logits.
        pad_id: The padding token.
        bos_id: The token that begins a text.
        eos_id: The token that ends a text.
        soft_prompt: The number of trainable prompt vectors. The other weights are then frozen.
        soft_prompt_ids: Tokens whose embeddings start the soft prompt, repeated to fill it.
        origins: The checkpoints, or Hugging Face folders or names, that the first weights came from. The
            checkpoint of a soft prompt or of LoRA finds its frozen weights again by these.
        seed: The seed of the weights that no origin has.
        lora: The rank of the low-rank adapters, or 0 for none. The other weights are then frozen.
        lora_alpha: The adapters' product is scaled by `lora_alpha / lora`.

    Example:
        ```python
        config = accel.models.build_model("neox", layers=2).config
        print(config.hidden, config.rotary_share)
        ```
    """

    family: str
    task: str
    vocab_size: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    seq_len: int
    max_positions: int

    dropout: float = 0.0
    attention_dropout: float | None = None
    embedding_dropout: float | None = None
    classifier_dropout: float | None = None

    norm_eps: float = 1e-5
    gelu: str = "none"
    attention_bias: bool = True
    parallel_residual: bool = False
    rotary_share: float = 0.0
    rotary_base: float = 10000.0
    token_types: int = 2
    tied: bool = True

    labels: tuple[str, ...] = ()
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None

    soft_prompt: int = 0
    soft_prompt_ids: tuple[int, ...] = ()

    origins: tuple[str, ...] = ()
    seed: int | None = None

    lora: int = 0
    lora_alpha: float = 0.0

    def __post_init__(self) -> None:
        self._check_values()
        family = family_of(self.family)
        if self.task not in family.tasks:
            others = [name for name, other in all_families().items() if self.task in other.tasks]
            raise ModelError(
                f"{self.family} has no task {self.task!r}. Use one of {', '.join(family.tasks)}"
                + (f", or --model {others[0]}." if others else ".")
            )
        if self.hidden % self.heads:
            raise ModelError(
                f"{self.heads} heads do not divide a width of {self.hidden}. "
                f"Use --hidden {round_up(self.hidden, self.heads)}, or another --heads."
            )
        if self.kv_heads != self.heads and not family.grouped_queries:
            other = next(name for name, other in all_families().items() if other.grouped_queries)
            raise ModelError(
                f"{self.family} has no grouped queries. Drop --kv-heads, or use --model {other}."
            )
        if self.heads % self.kv_heads:
            raise ModelError(f"--kv-heads {self.kv_heads} does not divide {self.heads} heads. Use a divisor.")
        # Features turn in pairs, so an odd number of them is rounded up, as it is in Transformers.
        if self.rotary_share and not 0 < round_up(self.rotary_size, 2) <= self.head_size:
            raise ModelError(
                f"Rotary positions turn pairs of features, and {self.rotary_share:g} of a head of "
                f"{self.head_size} is {self.rotary_size}. "
                f"Use --hidden {round_up(self.hidden, 8 * self.heads)}, or fewer --heads."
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
    def sizes(self) -> dict[str, int | None]:
        """Those that have flags of their own."""
        return {"layers": self.layers, "hidden": self.hidden, "heads": self.heads, "kv_heads": self.kv_heads}

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.hidden // self.heads

    @property
    def rotary_size(self) -> int:
        """How many features of a head rotary positions turn."""
        return int(self.head_size * self.rotary_share)

    @property
    def is_partly_frozen(self) -> bool:
        """Whether its checkpoints leave weights out, to be found again by `origins` and `seed`."""
        return bool(self.soft_prompt or self.lora)

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model has a vocabulary head."""
        return self.task not in ("classify", "regress")

    @property
    def classifies(self) -> bool:
        """Whether the model has a classification head."""
        return self.task in ("classify", "multitask")

    @property
    def regresses(self) -> bool:
        """Whether the model has a regression head."""
        return self.task in ("regress", "multitask")

    @property
    def padding_id(self) -> int | None:
        """The end-of-text token stands in where there is no padding token."""
        return self.eos_id if self.pad_id is None else self.pad_id

    def dropout_of(self, place: str) -> float:
        """The dropout probability in "attention", "embedding" or "classifier"."""
        rate = getattr(self, f"{place}_dropout")
        return self.dropout if rate is None else rate

    def to_json(self) -> dict[str, Any]:
        """The fields, as a checkpoint stores them."""
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> ModelConfig:
        """The reverse of `to_json`."""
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


class ModelOptions(TypedDict, total=False):
    """The fields of `ModelConfig` as keywords. None leaves one at its default."""

    task: str | None
    vocab_size: int | None
    layers: int | None
    hidden: int | None
    heads: int | None
    kv_heads: int | None
    mlp: int | None
    seq_len: int | None
    max_positions: int | None
    dropout: float | None
    attention_dropout: float | None
    embedding_dropout: float | None
    classifier_dropout: float | None
    norm_eps: float | None
    gelu: str | None
    attention_bias: bool | None
    parallel_residual: bool | None
    rotary_share: float | None
    rotary_base: float | None
    token_types: int | None
    tied: bool | None
    labels: int | Sequence[str] | None
    pad_id: int | None
    bos_id: int | None
    eos_id: int | None
    soft_prompt: int | None
    soft_prompt_ids: Sequence[int] | None
    origins: tuple[str, ...] | None
    seed: int | None
    lora: int | None
    lora_alpha: float | None


def make_config(family: str, preset: str | None = None, **options: object) -> ModelConfig:
    """The `ModelOptions` win over the preset, and the preset over the family's defaults."""
    family = family_name(family)
    known = [field.name for field in fields(ModelConfig)]
    for name in options:
        if name not in known:
            raise ModelError(f"A model has no option {name!r}.{suggest(name, known)}")
    given = {name: value for name, value in options.items() if value is not None}
    described = family_of(family)
    values: dict[str, Any] = {"family": family, "task": described.tasks[0], **_DEFAULT_SIZES._asdict()}
    values |= described.defaults
    if preset is not None:
        sizes, owner = find_preset(preset)
        if owner not in (None, family):
            raise ModelError(f"{preset} is a size of {owner}. Use --model {owner}.")
        values |= sizes
        if "hidden" in given:
            values.pop("mlp", None)
    values |= given
    for name in ("hidden", "heads"):
        _check_count(name, values[name])
    if values.get("lora"):
        values["lora_alpha"] = values.get("lora_alpha") or 2 * values["lora"]
    values.setdefault("kv_heads", values["heads"])
    values.setdefault("max_positions", values["seq_len"])
    values.setdefault("mlp", described.mlp_size(values["hidden"], values["heads"]))
    labels = values.get("labels", 2) if values["task"] in ("classify", "multitask") else ()
    values["labels"] = tuple(map(str, range(labels) if isinstance(labels, int) else labels))
    values["soft_prompt_ids"] = tuple(map(int, values.get("soft_prompt_ids", ())))
    return ModelConfig(**values)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def _check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**28:
        raise ModelError(f"{name} is a whole number from {least} to {2**28 - 1}, not {value!r}.")
