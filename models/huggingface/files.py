"""The files of a Hugging Face folder, or of a name on the hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from accel.errors import ModelError
from accel.textfiles import read_text

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_JSON_LIMIT = 32 * 2**20


class Files:
    """A folder, if there is one of this name. Otherwise files are downloaded one by one, when asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(os.path.expanduser(source))
        self.folder = path.resolve() if os.path.isdir(path) else None
        self.name = str(self.folder or source)
        if self.folder is None and os.path.exists(path):
            raise ModelError(f"{source} is a file. Give the folder that holds {CONFIG} and the weights.")
        if self.folder is None and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise ModelError(f"There is no folder {str(source)!r}. Give a model's folder, or its hub name.")

    def find(self, filename: str) -> Path | None:
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        from huggingface_hub import errors, hf_hub_download  # Slow to import, and a folder never needs it.

        try:
            return Path(hf_hub_download(self.name, filename))
        except errors.LocalEntryNotFoundError as error:
            # Offline, a file that was never cached may as well not exist; only the config must.
            if filename == CONFIG:
                raise self._unreachable(filename, error) from error
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            raise self._unreachable(filename, error) from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            value = json.loads(read_text(path, _JSON_LIMIT))
        except (ValueError, RecursionError) as error:
            raise ModelError(
                f"{path} is not valid JSON ({error}). Download or save the model again."
            ) from error
        if not isinstance(value, dict):
            raise ModelError(f"{path} must hold a JSON object. Download or save the model again.")
        return value

    def config(self) -> dict[str, Any]:
        found = self.read_json(CONFIG)
        if found is None:
            raise ModelError(
                f"{self.name} has no {CONFIG}, so it is not a Hugging Face model. "
                "Give a folder written by save_pretrained or `accel export`."
            )
        return found

    def weight_files(self) -> list[Path]:
        if whole := self.find(WEIGHTS):
            return [whole]
        index = self.read_json(INDEX)
        if index is None:
            raise self._no_safetensors()
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(_is_plain_name(shard) for shard in shards.values()):
            raise ModelError(
                f"{self.name}/{INDEX} must map tensors to files beside it. Save the model again."
            )
        found = {shard: self.find(shard) for shard in sorted(set(shards.values()))}
        if missing := [shard for shard, path in found.items() if path is None]:
            raise ModelError(
                f"{self.name} lacks {missing[0]}, which its index lists. Download the model again."
            )
        return [path for path in found.values() if path is not None]

    def tokenizer_files(self) -> list[Path]:
        return [path for filename in TOKENIZER_FILES if (path := self.find(filename))]

    def _no_safetensors(self) -> ModelError:
        pickles = sorted(self.folder.glob("pytorch_model*.bin")) if self.folder else []
        found = f"only {pickles[0].name}, a pickle" if pickles else f"no {WEIGHTS} within reach"
        return ModelError(
            f"{self.name} has {found}. accel reads safetensors only, because a pickle can run code. "
            "If you trust the model, load it with Transformers and call save_pretrained(folder), "
            "which writes safetensors."
        )

    def _unreachable(self, filename: str, error: Exception) -> ModelError:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        return ModelError(
            f"{self.name!r} is not a folder here, and its {filename} could not be fetched from the "
            f"Hugging Face hub ({cause}). Check the name and the connection, or give a folder."
        )


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.-]*\.safetensors", name) is not None
