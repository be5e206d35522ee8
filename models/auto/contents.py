"""What an export of one of Transformers' classes holds: its config, its tensors and its adapters."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from accel.models import lora
from accel.models.auto import library, structure
from accel.models.auto.builder import TransformersBuilder
from accel.models.auto.config import TransformersConfig
from accel.models.huggingface.files import CONFIG
from accel.models.huggingface.writing import Adapter


def save_config(config: TransformersConfig, folder: Path) -> None:
    own = config.lay_out().config
    own.architectures = [config.class_name]
    own.to_json_file(folder / CONFIG)


def tensors(builder: TransformersBuilder) -> Iterator[tuple[str, Tensor]]:
    """As `save_pretrained` names them, with any adapters merged into them."""
    model, skeleton = builder.config.lay_out(), builder.skeleton()
    transposed = {name for name, is_transposed in structure.linear_layers(model).items() if is_transposed}
    weight = lora.merged(builder.config, builder.shapes, builder.weight, transposed)
    buffers = {lora.base_name(name): one for name, one in skeleton.named_buffers(remove_duplicate=False)}
    parameters = dict(model.named_parameters())
    # A block at a time, because a stored tensor may be made from several of one block's parameters.
    groups = defaultdict(list)
    for name in (name for name in model.state_dict() if name in parameters or name in buffers):
        block = re.match(r".*?\.\d+\.", name)
        groups[block[0] if block else name.rpartition(".")[0]].append(name)
    for names in groups.values():
        group = {name: weight(name) if name in parameters else buffers[name] for name in names}
        yield from library.to_file_names(model, group).items()


def adapter(builder: TransformersBuilder) -> Adapter:
    layers = structure.linear_layers(builder.config.lay_out())
    matrices = {
        layer: (builder.weight(f"{layer}{lora.DOWN}weight"), builder.weight(f"{layer}{lora.UP}weight"))
        for layer in layers
    }
    return Adapter(matrices, list(layers), any(layers.values()))
