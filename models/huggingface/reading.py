"""A Hugging Face model as a source of weights for one of accel's own families."""

from dataclasses import replace

from accel.errors import ModelError
from accel.models.huggingface import names
from accel.models.huggingface.configs import format_of, read_config
from accel.models.huggingface.files import CONFIG, Files
from accel.models.huggingface.tensors import LazyTensor, StoredTensor, stored_tensors
from accel.models.weights import FolderWeights

_TOKENS, _HEAD = "embedding.tokens.weight", "head.weight"


class NotCoveredError(ModelError):
    """None of accel's own families computes what a `config.json` describes."""

    def __init__(self, folder: str, reason: str) -> None:
        super().__init__(
            f"{folder}/{CONFIG}: {reason} accel.models.from_transformers loads other models than accel's own "
            "families, as Transformers' classes."
        )
        self.folder, self.reason = folder, reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.folder, self.reason)


class FamilyWeights(FolderWeights):
    """Only the config is read at first, so that planning downloads no weights."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        theirs = files.config()
        try:
            self.config = replace(read_config(theirs), origins=(files.name,))
        except ModelError as error:
            raise NotCoveredError(files.name, str(error)) from error
        self._format = format_of(theirs)[1]
        self._wanted = {
            ours: [names.canonical(name, self._format) for name in their_names]
            for ours, their_names in names.tensor_names(self._format, self.config).items()
        }

    def _match(self) -> dict[str, list[LazyTensor]]:
        stored, wanted = self._stored(), self._wanted
        # Of two tied tensors, either may have been saved.
        if self.config.tied and wanted[_HEAD][0] in stored:
            stored.setdefault(wanted[_TOKENS][0], stored[wanted[_HEAD][0]])
        if self._format.head_bias in stored:
            stored.setdefault(wanted["head.bias"][0], stored.pop(str(self._format.head_bias)))

        if unknown := set(stored).difference(*wanted.values()):
            raise ModelError(
                f"{self.files.name} holds {stored[min(unknown)].key}, which the model in its {CONFIG} has no "
                "place for. Restore the config that the weights were saved with."
            )
        copies = {}
        for ours, theirs in wanted.items():
            if all(name in stored for name in theirs):
                copies[ours] = [self._join(ours, [stored[name] for name in theirs])]
            elif names.is_body(ours):
                lacking = next(name for name in theirs if name not in stored)
                raise ModelError(
                    f"{self.files.name} lacks {lacking}, which its {CONFIG} calls for. "
                    "Download or save the model again."
                )
        if self.config.tied and _HEAD in copies and copies[_HEAD] != copies[_TOKENS]:
            copies[_TOKENS] += copies[_HEAD]
        return copies

    def _stored(self) -> dict[str, StoredTensor]:
        stored = {}
        for name, tensor in stored_tensors(self.files.weight_files()).items():
            if not names.is_derived(name):
                tensor.refuse_quantised()
                stored[names.canonical(name, self._format)] = tensor
        return stored

    def _join(self, name: str, tensors: list[StoredTensor]) -> LazyTensor:
        try:
            return names.join(name, tensors, self._format, self.config)
        except ValueError as error:
            raise ModelError(
                f"{tensors[0].key} in {self.files.name} has shape {list(tensors[0].shape)}, which does not "
                f"fit its {CONFIG} ({error}). Restore the config that the weights were saved with."
            ) from error
