"""Between a Transformers config.json and a `ModelConfig`."""

from collections.abc import Mapping
from typing import Any

from accel.errors import ModelError
from accel.models.config import ModelConfig, make_config
from accel.models.families import all_families, family_of
from accel.models.family import Format

_ALWAYS_FIXED = {"add_cross_attention": False, "pruned_heads": {}, "quantization_config": None}
_GELU = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}
_TASK_OF_CLASS = {
    "LMHeadModel": "lm",
    "ForCausalLM": "lm",
    "ForMaskedLM": "mlm",
    "ForPreTraining": "pretrain",
    "ForSequenceClassification": "classify",
}
_TOKEN_KEYS = {"pad_id": "pad_token_id", "bos_id": "bos_token_id", "eos_id": "eos_token_id"}
_MAX_LABELS = 2**20


def format_of(theirs: Mapping[str, Any]) -> tuple[str, Format]:
    """The family that reads a config's `model_type`, and how."""
    formats = [(name, form) for name, family in all_families().items() for form in family.formats]
    for name, form in formats:
        if form.model_type == theirs.get("model_type"):
            return name, form
    known = ", ".join(form.model_type for _, form in formats)
    raise _unimplemented("model_type", theirs.get("model_type"), known)


def written_format(config: ModelConfig) -> Format:
    formats = family_of(config.family).formats
    if not formats:
        raise ModelError(f"{config.family} has no Hugging Face format, so it cannot be exported.")
    return formats[0]


def read_config(theirs: Mapping[str, Any]) -> ModelConfig:
    family, form = format_of(theirs)
    for key, only in {**_ALWAYS_FIXED, "is_causal": family_of(family).causal, **form.fixed}.items():
        if theirs.get(key) not in (only, None):
            raise _unimplemented(key, theirs[key], repr(only))
    if theirs.get("auto_map") and not form.has_own_code:
        raise _unimplemented("auto_map", theirs["auto_map"], "Transformers' own model classes")

    values = {ours: theirs.get(key, default) for ours, (key, default) in form.keys.items()}
    if "gelu" in values:
        if str(values["gelu"]) not in _GELU:
            raise _unimplemented(form.keys["gelu"][0], values["gelu"], ", ".join(_GELU))
        values["gelu"] = _GELU[values["gelu"]]
    if "rotary_base" in values:
        values |= _read_rotary(theirs, form)
    for ours, key in _TOKEN_KEYS.items():
        token: Any = theirs.get(key)
        token = token[0] if isinstance(token, list) and token else token
        # Small models often keep a default that lies outside their vocabulary.
        is_token = isinstance(token, int) and isinstance(values["vocab_size"], int)
        values[ours] = token if is_token and 0 <= token < values["vocab_size"] else None
    values |= _read_task(theirs, form, family_of(family).tasks)
    config = make_config(family, seq_len=values["max_positions"], **values)
    if theirs.get("head_dim") not in (config.head_size, None):
        raise _unimplemented("head_dim", theirs["head_dim"], f"hidden_size / heads, {config.head_size}")
    return config


def _read_rotary(theirs: Mapping[str, Any], form: Format) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling", "rotary"):
        rope = theirs.get(key) or {}
        if not isinstance(rope, dict) or not _is_unscaled(rope, theirs):
            raise _unimplemented(key, rope, "unscaled rotary positions, or dynamic scaling past the last")
        values["rotary_base"] = rope.get("rope_theta", rope.get("base", values.get("rotary_base")))
        values["rotary_share"] = rope.get("partial_rotary_factor", values.get("rotary_share"))
    share = values["rotary_share"] or theirs.get("partial_rotary_factor")
    if "rotary_share" not in form.keys:
        if share not in (1, None):
            raise _unimplemented("partial_rotary_factor", share, "1.0")
    elif 0 in (values["rotary_share"], theirs.get(form.keys["rotary_share"][0])):
        raise _unimplemented(form.keys["rotary_share"][0], 0, "a share above 0")
    return {name: value for name, value in values.items() if value is not None}


def _is_unscaled(rope: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "dynamic":
        return kind in ("default", "origin")
    # Dynamic scaling starts past max_position_embeddings, where we refuse input, unless it names a start.
    positions = theirs.get("max_position_embeddings")
    return "alpha" not in rope and rope.get("original_max_position_embeddings") in (None, positions)


def _read_task(theirs: Mapping[str, Any], form: Format, tasks: tuple[str, ...]) -> dict[str, Any]:
    classes = theirs.get("architectures") or [f"{form.classes}Model"]
    suffix = (
        str(classes[0] if isinstance(classes, list) else classes).lower().removeprefix(form.classes.lower())
    )
    by_suffix = {name.lower(): task for name, task in _TASK_OF_CLASS.items()} | {"model": tasks[0]}
    task = by_suffix.get(suffix)
    if task not in tasks:
        raise _unimplemented("architectures", classes, "language-model, pre-training and sequence heads")
    if task == "pretrain" and theirs.get("accel_task") == "multitask":
        task = "multitask"
    if task not in ("classify", "multitask"):
        return {"task": task}

    names = theirs.get("id2label") or {}
    count = len(names) if names and isinstance(names, dict) else theirs.get("num_labels", 2)
    if not isinstance(names, dict) or not isinstance(count, int) or not 1 <= count <= _MAX_LABELS:
        raise ModelError(f"id2label must name from 1 to {_MAX_LABELS} labels. Save the model again.")
    problem = "regression" if count == 1 else "single_label_classification"
    if theirs.get("problem_type") not in (problem, None):
        raise _unimplemented("problem_type", theirs["problem_type"], "one class, or one number, for each row")
    if count == 1:
        return {"task": "regress"}
    return {"task": task, "labels": [names.get(str(index), index) for index in range(count)]}


def write_config(config: ModelConfig) -> dict[str, Any]:
    form = written_format(config)
    values = vars(config) | {"gelu": "gelu_new" if config.gelu == "tanh" else "gelu"}
    values |= {f"{place}_dropout": config.dropout_of(place) for place in ("attention", "embedding")}
    suffix = {
        "lm": form.language_model,
        "mlm": "ForMaskedLM",
        "pretrain": "ForPreTraining",
        "multitask": "ForPreTraining",
    }.get(config.task, "ForSequenceClassification")
    theirs = {"model_type": form.model_type, "architectures": [form.classes + suffix], "dtype": "float32"}
    theirs |= {key: values[ours] for ours, (key, _) in form.keys.items()}
    theirs |= {key: values[ours] for ours, key in _TOKEN_KEYS.items()}
    extras: dict[str, Any] = {}
    if config.task != "lm":
        extras["pad_token_id"] = config.padding_id
    if config.classifies or config.regresses:
        labels = config.labels or ("score",)
        extras["id2label"] = {str(index): label for index, label in enumerate(labels)}
        extras["label2id"] = {label: index for index, label in enumerate(labels)}
        extras["problem_type"] = "single_label_classification" if config.classifies else "regression"
    if config.task == "multitask":
        extras["accel_task"] = "multitask"
    return theirs | extras


def _unimplemented(key: str, value: object, implemented: str) -> ModelError:
    return ModelError(f"{key} = {str(value)[:200]} is not implemented (only {implemented}).")
