"""Building one of Transformers' classes as a skeleton, and reading any part of its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from accel.checkpoint.region import Region
from accel.errors import ModelError
from accel.models import lora
from accel.models.auto import library, structure
from accel.models.auto.config import TransformersConfig, check_saved, read_config
from accel.models.auto.reading import TransformersWeights
from accel.models.base_builder import BaseBuilder
from accel.models.huggingface.files import Files
from accel.models.weights import Weights, seed_for
from accel.parallel.spec import ModelSpec
from accel.plan.spelling import names_keywords

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TransformersBuilder(BaseBuilder[TransformersConfig, "PreTrainedModel"]):
    def spec_of(self, skeleton: nn.Module) -> ModelSpec:
        spec = super().spec_of(skeleton)
        architecture = structure.architecture_of(skeleton, self.config) if self.config.seq_len else None
        return replace(spec, architecture=architecture) if architecture else spec

    def buffer(self, name: str, like: Tensor) -> Tensor | None:
        """A buffer's stored values, if a source has them."""
        values = self._read(name, like.shape, Region(0, like.numel()), like.dtype)
        return None if values is None else values.view(like.shape)

    def _lay_out(self) -> PreTrainedModel:
        model = self.config.lay_out()
        buffers = dict(model.named_buffers(remove_duplicate=False))
        library.initialise(model, list(buffers), seed_for(self.config.seed, "buffers"))
        for name in buffers.keys() & model.state_dict().keys():
            if (stored := self.buffer(name, buffers[name])) is not None:
                model.get_buffer(name).copy_(stored)
        if self.config.lora:
            self._add_adapters(model)
        return model

    def _add_adapters(self, model: PreTrainedModel) -> None:
        layers = structure.linear_layers(model)
        try:
            with torch.device("meta"):
                lora.add_adapters(model, self.config, list(layers), any(layers.values()))
        except ValueError as error:
            raise ModelError(
                f"peft cannot put adapters on the linear layers of {self.config.class_name} "
                f"({str(error).strip().splitlines()[0]}). Drop --lora."
            ) from error

    def _initial(self, name: str, shape: torch.Size) -> Tensor:
        model = self.config.lay_out()
        library.initialise(model, [name], seed_for(self.config.seed, name))
        return model.get_parameter(name).detach()

    def _open_folder(self, name: str) -> Weights:
        return TransformersWeights(Files(name), self.config)

    def _fresh_heads(self, unstored: list[str]) -> str | None:
        return " or ".join(dict.fromkeys(name.rpartition(".")[0] or name for name in unstored))


@names_keywords()
def from_transformers(
    source: str | os.PathLike[str],
    model_class: type | None = None,
    *,
    seq_len: int | None = None,
    config: Mapping[str, object] | None = None,
) -> TransformersBuilder:
    """A builder of one of Transformers' own models, of which each rank reads only its part.

    Give it to `accel.prepare` in place of the model. The weights are those of Transformers'
    `from_pretrained`, in fp32. Only `config.json` is read until the weights are needed, and code that comes
    with a model is never run. Calling the builder gives the whole model on the host.

    Args:
        source: A folder with `config.json` and safetensors files, or a name on the Hugging Face hub.
        model_class: A class of Transformers, or an `AutoModelFor...`. The default is the class that saved the
            model. A head that the folder lacks starts from the seed, with a warning.
        seq_len: The length of the training rows, from which the plan estimates the activations.
        config: Changes to the model's config, such as `{"num_labels": 3}`.

    Example:
        ```python
        builder = accel.models.from_transformers("HuggingFaceTB/SmolLM2-135M", seq_len=512)
        engine = accel.prepare(builder, engine="fsdp", tensor_parallel=3)
        engine.train_step(batch, lambda model, batch: model(**batch).loss)
        ```
    """
    if model_class is not None and not isinstance(model_class, type):
        raise ModelError(f"model_class is a class, such as transformers.AutoModel, not {model_class!r}.")
    if seq_len is not None and (type(seq_len) is not int or seq_len < 1):
        raise ModelError(f"seq_len is a number of tokens, not {seq_len!r}.")
    files = Files(source)
    read = replace(read_config(files, check_saved(files), model_class, config or {}), seq_len=seq_len)
    return TransformersBuilder(read, [TransformersWeights(files, read)])
