"""What an export of one of accel's own families holds: its config, its tensors and its adapters."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from accel.models import lora
from accel.models.builder import ModelBuilder
from accel.models.config import ModelConfig
from accel.models.huggingface import names
from accel.models.huggingface.configs import format_of, write_config, written_format
from accel.models.huggingface.files import CONFIG, Files
from accel.models.huggingface.writing import Adapter, write_json


def save_config(config: ModelConfig, folder: Path) -> None:
    write_json(folder / CONFIG, write_config(config))


def tensors(config: ModelConfig, weight: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Under Transformers' names, with any adapters merged into them."""
    form, plain = written_format(config), replace(config, lora=0)
    if config.lora:
        weight = lora.merged(config, ModelBuilder(config).shapes, weight)
    their_names = names.tensor_names(form, plain)
    for name in ModelBuilder(plain).shapes:
        if name == "head.bias" and form.head_bias:
            yield form.head_bias, weight(name)
            if config.tied:  # Transformers then ties the bias to its other name too.
                continue
        yield from zip(their_names[name], names.split(name, weight(name), form, config), strict=True)


def adapter(builder: ModelBuilder, base: str | None) -> Adapter:
    """For the Hugging Face model `base`, or without one for the family's own export."""
    config = builder.config
    form = format_of(Files(base).config())[1] if base else written_format(config)
    their_names = names.tensor_names(form, config)
    matrices = {}
    for name in (name for name in builder.shapes if lora.DOWN in name):
        layer, up = name.partition(lora.DOWN)[0], builder.weight(name.replace(lora.DOWN, lora.UP))
        # Their q, k and v share the first matrix of our fused layer, and each take rows of the second.
        ups = names.split_outputs(name, up, form, config)
        for theirs, part in zip(their_names[f"{layer}.weight"], ups, strict=True):
            matrices[theirs.removesuffix(".weight")] = builder.weight(name), part
    return Adapter(matrices, sorted({layer.rpartition(".")[2] for layer in matrices}), form.transposed)
