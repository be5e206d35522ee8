"""Between the tensors of a Transformers checkpoint and the parameters of accel's own families."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accel.models.config import ModelConfig
from accel.models.families import family_of
from accel.models.family import Format
from accel.models.huggingface.tensors import LazyTensor, cat

# Buffers that older versions of Transformers saved, all of which follow from the config.
_DERIVED = re.compile(r".*\.((attn|attention)\.(masked_)?bias|inv_freq|position_ids|token_type_ids)")


def is_body(name: str) -> bool:
    """Whether every model of the family has this parameter of ours, whatever its task."""
    return name.startswith(("embedding.", "blocks.", "norm."))


def is_derived(their_name: str) -> bool:
    return _DERIVED.fullmatch(their_name) is not None


def canonical(their_name: str, form: Format) -> str:
    """One spelling for a tensor that was saved with or without its head, by old or new versions."""
    name = their_name.removeprefix(f"{form.base}.")
    for other, usual in form.respellings.items():
        name = name.replace(other, usual)
    return name


def tensor_names(form: Format, config: ModelConfig) -> dict[str, list[str]]:
    """Each parameter that a model of this config may have under any task, to its names in their files."""
    modules = dict(form.modules)
    if config.task == "regress":
        modules["regressor"] = modules.pop("classifier")
    elif config.task == "multitask":
        modules["regressor"] = "regressor"
    names = {}
    for name in _parameters_of_one_block(config):
        ours, _, kind = name.replace("blocks.0.", "blocks.{}.").rpartition(".")
        theirs = modules.get(ours, ())
        for layer in range(config.layers if "{}" in ours else 1) if theirs else ():
            parts = [theirs] if isinstance(theirs, str) else theirs
            names[f"{ours.format(layer)}.{kind}"] = [f"{part.format(layer)}.{kind}" for part in parts]
    return names


def _parameters_of_one_block(config: ModelConfig) -> list[str]:
    """Of a model with one block and the heads of all its family's tasks."""
    family = family_of(config.family)
    small = replace(config, layers=1, lora=0, soft_prompt=0, soft_prompt_ids=(), labels=("0", "1"))
    with torch.device("meta"):
        models = [family.build(replace(small, task=task)) for task in family.tasks]
    return list({name: 0 for model in models for name, _ in model.named_parameters(remove_duplicate=False)})


def join(name: str, tensors: Sequence[LazyTensor], form: Format, config: ModelConfig) -> LazyTensor:
    """Our parameter `name`, from their tensors. Raises ValueError where their shapes do not fit together."""
    if _is_transposed(name, form) and tensors[0].ndim == 2:
        tensors = [tensors[0].transpose(0, 1)]
    if len(tensors) == 1 and not (form.stacked_qkv and ".qkv." in name):
        return tensors[0]
    sizes = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
    if [tensor.shape[:1] for tensor in tensors] not in ([(sum(sizes),)], [(size,) for size in sizes]):
        raise ValueError(f"queries, keys and values have {sizes} rows")
    if len(tensors) == 1:
        tensors = [tensors[0].narrow(0, sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    groups = zip(*(tensor.chunk(config.kv_heads) for tensor in tensors), strict=True)
    return cat([part for group in groups for part in group])


def split(name: str, tensor: Tensor, form: Format, config: ModelConfig) -> list[Tensor]:
    """The reverse of `join`."""
    tensors = split_outputs(name, tensor, form, config)
    return [tensors[0].t()] if _is_transposed(name, form) else tensors


def split_outputs(name: str, tensor: Tensor, form: Format, config: ModelConfig) -> list[Tensor]:
    """A tensor with a row for each output of our layer, as their layers divide and order those."""
    is_one_tensor = isinstance(form.modules["blocks.{}.attention.qkv"], str)
    if ".qkv." not in name or (is_one_tensor and not form.stacked_qkv):
        return [tensor]
    groups = tensor.unflatten(0, (config.kv_heads, -1, config.head_size))
    parts = [part.flatten(0, 2) for part in groups.split([config.heads // config.kv_heads, 1, 1], dim=1)]
    return [torch.cat(parts)] if is_one_tensor else parts


def _is_transposed(name: str, form: Format) -> bool:
    return form.transposed and name.startswith("blocks.")
