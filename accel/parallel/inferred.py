"""The spec of a model that was given none: its own, or one made from Transformers' plans for it."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import nn

from accel.parallel.blocks import matching
from accel.parallel.parts import is_plain_table
from accel.parallel.spec import HasSpec, ModelSpec, Split

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Transformers' names for the styles of a tensor-parallel plan. Release 5 renamed some.
_SPLITS: dict[str, Split] = {
    "colwise": "columns",
    "rowwise": "rows",
    "colwise_gather_output": "columns-gathered",
    "colwise_rep": "columns-gathered",
    "rowwise_split_input": "rows-scattered",
    "rowwise_rep": "rows-scattered",
    "replicated_with_grad_allreduce": "per-head",
}
# Transformers' options, in a config or a call, that collect a result from every layer.
LAYER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_INSTEAD = 'Pass spec=accel.ModelSpec(...), or spread it with engine="fsdp" alone.'


def spec_of(model: nn.Module) -> ModelSpec:
    if isinstance(model, HasSpec):
        return model.model_spec()
    spec = ModelSpec(position_wise=[path for path, one in model.named_modules() if _is_position_wise(one)])
    inner = transformers_models(model)
    if len(inner) != 1:
        return spec
    # It may lie inside a wrapper, such as peft's or torch.compile's.
    ((path, pretrained),) = inner.items()
    prefix = f"{path}." if path else ""
    return _with_tensor_plan(_with_pipeline_plan(spec, pretrained, prefix), pretrained, prefix)


def transformers_models(model: nn.Module) -> dict[str, Any]:
    """The outermost Transformers models in this one, by name."""
    modelling = sys.modules.get("transformers.modeling_utils")
    found: dict[str, Any] = {}
    for path, module in model.named_modules() if modelling else ():
        is_inner = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if modelling and isinstance(module, modelling.PreTrainedModel) and not is_inner:
            found[path] = module
    return found


def is_cache(value: object) -> bool:
    """Whether it is Transformers' cache of keys and values, to which each call of a block appends."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def generates_through_peft(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    is_wrapped = peft is not None and isinstance(model, peft.PeftModel)
    return is_wrapped and any(inner.can_generate() for inner in transformers_models(model).values())


def _with_pipeline_plan(spec: ModelSpec, model: "PreTrainedModel", prefix: str) -> ModelSpec:
    paths = [path for path, _ in model.named_modules() if path in _plan(model, "pp_plan")]
    lists = [path for path in paths if isinstance(model.get_submodule(path), nn.ModuleList)]
    if len(lists) != 1:
        return _without(spec, "pipeline", f"{type(model).__name__} declares no pipeline plan. {_INSTEAD}")
    if asked := next((name for name in LAYER_OUTPUTS if getattr(model.config, name, False)), None):
        why = f"{asked} needs all the layers, and a stage has only some. Set it to False in the config"
        spec = _without(spec, "pipeline", f'{why}, or spread the model with engine="fsdp" alone.')
    # A plan lists the base model's modules in their order of use, and a head's apart.
    base = [
        path for path in _plan(model, "pp_plan") if path.rpartition(".")[0] == lists[0].rpartition(".")[0]
    ]
    before = base[: base.index(lists[0])]
    return replace(
        spec,
        blocks=prefix + lists[0],
        first_stage=[prefix + path for path in paths if path in before],
        last_stage=[prefix + path for path in paths if path not in (*before, *lists)],
        headless={"labels": None},
    )


def _with_tensor_plan(spec: ModelSpec, model: "PreTrainedModel", prefix: str) -> ModelSpec:
    name, ends = type(model).__name__, _vocabulary_layers(model)
    # A plan may name layers that this configuration lacks.
    plan = {
        pattern: style
        for pattern, style in _plan(model, "tp_plan").items()
        if matching(model, pattern).keys() - ends.keys()
    }
    if not plan:
        return _without(spec, "tensor_parallel", f"{name} declares no tensor-parallel plan. {_INSTEAD}")
    for pattern, style in plan.items():
        if style not in _SPLITS:
            why = f"{name}'s plan splits {pattern} by {style!r}, a style that accel does not have."
            return _without(spec, "tensor_parallel", f"{why} {_INSTEAD}")
    split = {prefix + pattern: _SPLITS[style] for pattern, style in plan.items()}
    # A subclass of a table may compute with more than its rows, so then both ends stay whole.
    if all(is_plain_table(layer) or isinstance(layer, nn.Linear) for layer in ends.values()):
        split |= {prefix + path: "vocabulary" for path in ends}
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", None)
    return replace(spec, split=split, heads=heads)


def _plan(model: "PreTrainedModel", name: str) -> dict[str, Any]:
    """Release 4 keeps a plan under a private name, and earlier ones have none."""
    return dict(getattr(model, name, None) or getattr(model, f"_{name}", None) or {})


def _vocabulary_layers(model: "PreTrainedModel") -> dict[str, nn.Module]:
    try:
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:
        return {}
    return {path: module for path, module in model.named_modules() if any(module is end for end in ends)}


def _without(spec: ModelSpec, step: str, why: str) -> ModelSpec:
    return replace(spec, unsupported={**spec.unsupported, step: why})


def _is_position_wise(module: nn.Module) -> bool:
    """A class may declare it by `position_wise = True`. An MLP of Transformers with only linear layers is."""
    kind = type(module)
    if getattr(module, "position_wise", False) is True:
        return True
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("MLP")):
        return False
    holders = [inner for inner in module.modules() if list(inner.parameters(recurse=False))]
    # Transformers' Conv1D is a linear layer with a transposed weight.
    return len(holders) > 1 and all(
        isinstance(inner, nn.Linear) or type(inner).__name__ == "Conv1D" for inner in holders
    )
