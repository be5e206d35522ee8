"""A Hugging Face model as a source of weights, read one tensor at a time."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from accel.checkpoint.reader import open_tensors
from accel.errors import ModelError
from accel.models.huggingface import names
from accel.models.huggingface.configs import read_config
from accel.models.huggingface.files import CONFIG, Files

_TOKENS = "embedding.tokens.weight"
_FLOATS = ("F64", "F32", "F16", "BF16")

# A tensor's file, and its name there.
_Place = tuple[Path, str]


class Pretrained:
    """Only the config is read at first, so that planning downloads no weights."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.files = Files(source)
        theirs = self.files.read_json(CONFIG)
        if theirs is None:
            raise ModelError(
                f"{self.files.name} has no {CONFIG}, so it is not a Hugging Face model. "
                "Give a folder written by save_pretrained or `accel export`."
            )
        try:
            self.config = replace(read_config(theirs), origins=(self.files.name,))
        except ModelError as error:
            raise ModelError(f"{self.files.name}/{CONFIG}: {error}") from error
        self._model_type = theirs["model_type"]

    def provides(self, name: str) -> bool:
        return name in self._places

    def weight(self, name: str) -> Tensor:
        tensors = [_read(place) for place in self._places[name]]
        head = self._places.get("head.weight", self._places[_TOKENS]) if name == _TOKENS else None
        if (
            self.config.tied
            and head
            and head != self._places[name]
            and not torch.equal(tensors[0], _read(head[0]))
        ):
            raise ModelError(
                f"{self.files.name} says tie_word_embeddings, and stores a head that differs from the "
                f"embedding. Set tie_word_embeddings to false in its {CONFIG}."
            )
        try:
            return names.join(name, tensors, self.config)
        except RuntimeError as error:
            raise ModelError(
                f"{self._places[name][0][1]} in {self.files.name} has shape {list(tensors[0].shape)}, which "
                f"does not fit its {CONFIG}. Restore the config that the weights were saved with."
            ) from error

    @cached_property
    def _places(self) -> dict[str, list[_Place]]:
        stored = self._stored()
        wanted = {
            ours: [names.canonical(name) for name in theirs]
            for ours, theirs in names.tensor_names(self._model_type, self.config).items()
        }
        # Of two tied tensors, either may have been saved.
        if self.config.tied and wanted["head.weight"][0] in stored:
            stored.setdefault(wanted[_TOKENS][0], stored[wanted["head.weight"][0]])
        if names.BERT_HEAD_BIAS in stored and "head.bias" in wanted:
            stored.setdefault(wanted["head.bias"][0], stored.pop(names.BERT_HEAD_BIAS))

        unknown = set(stored).difference(*wanted.values())
        if unknown:
            raise ModelError(
                f"{self.files.name} holds {stored[min(unknown)][1]}, which the model in its {CONFIG} has no "
                "place for. Restore the config that the weights were saved with."
            )
        places = {}
        for ours, theirs in wanted.items():
            if all(name in stored for name in theirs):
                places[ours] = [stored[name] for name in theirs]
            elif names.is_body(ours):
                lacking = next(name for name in theirs if name not in stored)
                raise ModelError(
                    f"{self.files.name} lacks {lacking}, which its {CONFIG} calls for. "
                    "Download or save the model again."
                )
        return places

    def _stored(self) -> dict[str, _Place]:
        stored = {}
        for path in self.files.weight_files():
            try:
                with open_tensors(path) as file:
                    dtypes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} cannot be read ({error}). It may be cut short, or a Git LFS pointer: "
                    "download it again."
                ) from error
            for name, dtype in dtypes.items():
                if names.is_derived(name):
                    continue
                if dtype not in _FLOATS:
                    raise ModelError(f"{name} in {path} is quantised ({dtype}). Use the unquantised model.")
                stored[names.canonical(name)] = (path, name)
        return stored


def _read(place: _Place) -> Tensor:
    path, name = place
    with open_tensors(path) as file:
        # A copy, so that nothing goes on pointing into the file.
        return file.get_tensor(name).to(torch.float32, copy=True)
