"""Between a Transformers config.json and a `ModelConfig`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from accel.errors import ModelError
from accel.models.config import TASKS, ModelConfig, make_config


@dataclass(frozen=True)
class _Format:
    family: str
    # What the names of its Transformers classes start with.
    classes: str
    # Our field to their key, and their default for it.
    keys: Mapping[str, tuple[str, Any]]
    # Their options that change the maths, to the one value that is implemented.
    fixed: Mapping[str, Any] = field(default_factory=dict)


def _sizes(vocab: int, hidden: int, layers: int, heads: int, mlp: int, positions: int) -> dict[str, Any]:
    return {
        "vocab_size": ("vocab_size", vocab),
        "hidden": ("hidden_size", hidden),
        "layers": ("num_hidden_layers", layers),
        "heads": ("num_attention_heads", heads),
        "mlp": ("intermediate_size", mlp),
        "max_positions": ("max_position_embeddings", positions),
    }


_LLAMA_KEYS = _sizes(32000, 4096, 32, 32, 11008, 2048) | {
    "kv_heads": ("num_key_value_heads", None),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "attention_dropout": ("attention_dropout", 0.0),
    "attention_bias": ("attention_bias", False),
    "rotary_base": ("rope_theta", 10000.0),
    "tied": ("tie_word_embeddings", False),
}
_LLAMA_FIXED = {"hidden_act": "silu", "mlp_bias": False, "sliding_window": None, "rope_interleaved": False}
_INTERNLM_KEYS = _LLAMA_KEYS | {"vocab_size": ("vocab_size", 103168), "attention_bias": ("bias", True)}

_FORMATS = {
    "gpt2": _Format(
        "gpt2",
        "GPT2",
        {
            "vocab_size": ("vocab_size", 50257),
            "hidden": ("n_embd", 768),
            "layers": ("n_layer", 12),
            "heads": ("n_head", 12),
            "mlp": ("n_inner", None),
            "max_positions": ("n_positions", 1024),
            "gelu": ("activation_function", "gelu_new"),
            "norm_eps": ("layer_norm_epsilon", 1e-5),
            "dropout": ("resid_pdrop", 0.1),
            "attention_dropout": ("attn_pdrop", 0.1),
            "embedding_dropout": ("embd_pdrop", 0.1),
            "tied": ("tie_word_embeddings", True),
        },
        {
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "reorder_and_upcast_attn": False,
        },
    ),
    "gpt_neox": _Format(
        "neox",
        "GPTNeoX",
        _sizes(50432, 6144, 44, 64, 24576, 2048)
        | {
            "gelu": ("hidden_act", "gelu"),
            "norm_eps": ("layer_norm_eps", 1e-5),
            "dropout": ("hidden_dropout", 0.0),
            "attention_dropout": ("attention_dropout", 0.0),
            "attention_bias": ("attention_bias", True),
            "parallel_residual": ("use_parallel_residual", True),
            "rotary_share": ("rotary_pct", 0.25),
            "rotary_base": ("rotary_emb_base", 10000.0),
            "tied": ("tie_word_embeddings", False),
        },
    ),
    "llama": _Format("internlm", "Llama", _LLAMA_KEYS, _LLAMA_FIXED),
    "internlm": _Format("internlm", "InternLM", _INTERNLM_KEYS, _LLAMA_FIXED),
    "internlm2": _Format("internlm", "InternLM2", _INTERNLM_KEYS, _LLAMA_FIXED),
    "bert": _Format(
        "bert",
        "Bert",
        _sizes(30522, 768, 12, 12, 3072, 512)
        | {
            "gelu": ("hidden_act", "gelu"),
            "norm_eps": ("layer_norm_eps", 1e-12),
            "dropout": ("hidden_dropout_prob", 0.1),
            "attention_dropout": ("attention_probs_dropout_prob", 0.1),
            "classifier_dropout": ("classifier_dropout", None),
            "token_types": ("type_vocab_size", 2),
            "tied": ("tie_word_embeddings", True),
        },
        {"position_embedding_type": "absolute", "is_decoder": False},
    ),
}
_ALWAYS_FIXED = {"add_cross_attention": False, "pruned_heads": {}, "quantization_config": None}
# InternLM is written as Llama, which Transformers loads without running remote code.
WRITTEN_AS = {"gpt2": "gpt2", "neox": "gpt_neox", "internlm": "llama", "bert": "bert"}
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


def read_config(theirs: Mapping[str, Any]) -> ModelConfig:
    model_type = theirs.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FORMATS:
        raise _unimplemented("model_type", model_type, ", ".join(_FORMATS))
    form = _FORMATS[model_type]
    for key, only in {**_ALWAYS_FIXED, "is_causal": form.family != "bert", **form.fixed}.items():
        if theirs.get(key) not in (only, None):
            raise _unimplemented(key, theirs[key], repr(only))
    if theirs.get("auto_map") and not model_type.startswith("internlm"):
        raise _unimplemented("auto_map", theirs["auto_map"], "Transformers' own model classes")

    values = {ours: theirs.get(key, default) for ours, (key, default) in form.keys.items()}
    if "gelu" in values:
        if str(values["gelu"]) not in _GELU:
            raise _unimplemented(form.keys["gelu"][0], values["gelu"], ", ".join(_GELU))
        values["gelu"] = _GELU[values["gelu"]]
    if "rotary_base" in values:
        values |= _read_rotary(theirs, form.family)
    for ours, key in _TOKEN_KEYS.items():
        token: Any = theirs.get(key)
        token = token[0] if isinstance(token, list) and token else token
        # Small models often keep a default that lies outside their vocabulary.
        is_token = isinstance(token, int) and isinstance(values["vocab_size"], int)
        values[ours] = token if is_token and 0 <= token < values["vocab_size"] else None
    config = make_config(form.family, seq_len=values["max_positions"], **values, **_read_task(theirs, form))
    if theirs.get("head_dim") not in (config.head_size, None):
        raise _unimplemented("head_dim", theirs["head_dim"], f"hidden_size / heads, {config.head_size}")
    return config


def _read_rotary(theirs: Mapping[str, Any], family: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling", "rotary"):
        rope = theirs.get(key) or {}
        if not isinstance(rope, dict) or not _is_unscaled(rope, theirs):
            raise _unimplemented(key, rope, "unscaled rotary positions, or dynamic scaling past the last")
        values["rotary_base"] = rope.get("rope_theta", rope.get("base", values.get("rotary_base")))
        values["rotary_share"] = rope.get("partial_rotary_factor", values.get("rotary_share"))
    share = values["rotary_share"] or theirs.get("partial_rotary_factor")
    if family != "neox" and share not in (1, None):
        raise _unimplemented("partial_rotary_factor", share, "1.0")
    if family == "neox" and 0 in (values["rotary_share"], theirs.get("rotary_pct")):
        raise _unimplemented("rotary_pct", 0, "a share above 0")
    return {name: value for name, value in values.items() if value is not None}


def _is_unscaled(rope: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "dynamic":
        return kind in ("default", "origin")
    # It acts only past max_position_embeddings, where we refuse input, unless it names an earlier start.
    positions = theirs.get("max_position_embeddings")
    return "alpha" not in rope and rope.get("original_max_position_embeddings") in (None, positions)


def _read_task(theirs: Mapping[str, Any], form: _Format) -> dict[str, Any]:
    classes = theirs.get("architectures") or [f"{form.classes}Model"]
    suffix = (
        str(classes[0] if isinstance(classes, list) else classes).lower().removeprefix(form.classes.lower())
    )
    tasks = {name.lower(): task for name, task in _TASK_OF_CLASS.items()} | {"model": TASKS[form.family][0]}
    task = tasks.get(suffix)
    if task not in TASKS[form.family]:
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
    model_type = WRITTEN_AS[config.family]
    form = _FORMATS[model_type]
    values = vars(config) | {"gelu": "gelu_new" if config.gelu == "tanh" else "gelu"}
    values |= {f"{place}_dropout": config.dropout_of(place) for place in ("attention", "embedding")}
    suffix = {
        "lm": "LMHeadModel" if config.family == "gpt2" else "ForCausalLM",
        "mlm": "ForMaskedLM",
        "pretrain": "ForPreTraining",
        "multitask": "ForPreTraining",
    }.get(config.task, "ForSequenceClassification")
    theirs = {"model_type": model_type, "architectures": [form.classes + suffix], "dtype": "float32"}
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
    return ModelError(
        f"{key} = {str(value)[:200]} is not implemented (only {implemented}). "
        "Load this model with Transformers and give it to accel.prepare."
    )
