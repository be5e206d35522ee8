"""A Hugging Face folder as a source of weights for one of Transformers' classes."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from accel.backends.ranks import current_ranks
from accel.errors import ModelError
from accel.models.auto import library
from accel.models.auto.config import TransformersConfig, saving_class
from accel.models.huggingface import names
from accel.models.huggingface.files import CONFIG, Files
from accel.models.huggingface.tensors import LazyTensor, stored_tensors
from accel.models.weights import FolderWeights


class TransformersWeights(FolderWeights):
    """The file must match the model, except in the heads of a class other than the one that saved it."""

    def __init__(self, files: Files, config: TransformersConfig) -> None:
        super().__init__(files)
        self._config = config

    def _match(self) -> dict[str, list[LazyTensor]]:
        model = self._config.lay_out()
        found = library.to_model_names(model, stored_tensors(self.files.weight_files()))
        wanted = model.state_dict(keep_vars=True)
        aliases = defaultdict(list)
        for name, tensor in wanted.items():
            aliases[id(tensor)].append(name)
        # Of several tied tensors, any may have been saved.
        copies = {
            name: [found[alias] for alias in aliases[id(tensor)] if alias in found]
            for name, tensor in wanted.items()
        }

        may_lack, may_add = library.harmless_keys(model)
        computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        missing = _unmatched((name for name in wanted if not copies[name]), may_lack)
        extra = _unmatched(found.keys() - wanted.keys() - computed, may_add)
        self._check(model, missing, [name for name in extra if not names.is_derived(name)])
        return {name: stored for name, stored in copies.items() if stored}

    def _check(self, model: nn.Module, missing: list[str], extra: list[str]) -> None:
        is_same_class = saving_class(self._config.saved) == self._config.class_name
        lists = [f"{name}." for name, one in model.named_modules() if isinstance(one, nn.ModuleList)]
        # A file of a model without its head has names without their first part.
        blocks = (*lists, *(name.partition(".")[2] for name in lists if name.count(".") > 1))
        for name in missing:
            if is_same_class or name.startswith(blocks):
                raise ModelError(
                    f"{self.files.name} lacks {name}, which its {CONFIG} calls for. "
                    "Download or save the model again."
                )
        for name in extra:
            if is_same_class or name.startswith(blocks):
                raise ModelError(
                    f"{self.files.name} holds {name}, which the model in its {CONFIG} has no place for. "
                    "Restore the config that the weights were saved with."
                )
        if extra and current_ranks().rank == 0:
            others = f" and {len(extra) - 1} other tensors" if extra[1:] else ""
            warnings.warn(
                f"{self._config.class_name} does not use {extra[0]}{others} of {self.files.name}.",
                stacklevel=2,
            )


def _unmatched(keys: Iterable[str], patterns: list[str]) -> list[str]:
    return sorted(key for key in keys if not any(re.search(pattern, key) for pattern in patterns))
