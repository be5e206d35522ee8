"""Writing a folder that Transformers loads."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from accel.errors import ModelError
from accel.models.builder import ModelBuilder
from accel.models.config import ModelConfig
from accel.models.huggingface import names
from accel.models.huggingface.configs import WRITTEN_AS, write_config
from accel.models.huggingface.files import CONFIG, INDEX, WEIGHTS, Files
from accel.models.transformer import Transformer


def export(
    model: Transformer | ModelBuilder,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    shard_bytes: int = 2 * 10**9,
) -> None:
    """Write fp32 weights, the config and the files of `tokenizer` (a folder or hub name).

    The tokenizer defaults to that of the folder or name the model came from. `out` appears whole or not at
    all. From a builder, one shard at a time is in memory.
    """
    if not isinstance(model, (Transformer, ModelBuilder)):
        raise ModelError(f"export takes one of accel's own models, not {type(model).__name__}.")
    config, out = model.config, Path(os.path.abspath(os.path.expanduser(out)))
    if config.soft_prompt:
        raise ModelError(
            "A Transformers model has no place for a soft prompt, and the other weights did not change. "
            "Use the prompt with `accel generate --from RUN`."
        )
    staging = out.parent / f".export-{uuid4().hex}"
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(
                f"{out} already holds something, which is never overwritten. Choose another --out."
            )
        copies = _tokenizer_files(config, tokenizer)
        staging.mkdir(parents=True)
        _write_weights(_their_tensors(config, _weights_of(model)), staging, shard_bytes)
        _write_json(staging / CONFIG, write_config(config))
        for path in copies:
            shutil.copyfile(path, staging / path.name)
        staging.replace(out)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {out}: {error}. Free some space, or choose another --out.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _tokenizer_files(config: ModelConfig, tokenizer: str | os.PathLike[str] | None) -> list[Path]:
    if tokenizer is None:
        return [path for origin in config.origins[:1] for path in Files(origin).tokenizer_files()]
    paths = Files(tokenizer).tokenizer_files()
    if not paths:
        raise ModelError(f"{tokenizer} has no tokenizer files. Give a folder with tokenizer.json.")
    return paths


def _weights_of(model: Transformer | ModelBuilder) -> Callable[[str], Tensor]:
    if isinstance(model, ModelBuilder):
        return model.weight
    expected = ModelBuilder(model.config).shapes

    def weight(name: str) -> Tensor:
        parameter = model.get_parameter(name)
        if parameter.is_meta or parameter.shape != expected[name] or hasattr(parameter, "placements"):
            raise ModelError(f"This process does not hold the whole of {name}. Export from a checkpoint.")
        return parameter.detach().cpu().float()

    return weight


def _their_tensors(config: ModelConfig, weight: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    their_names = names.tensor_names(WRITTEN_AS[config.family], config)
    for name in ModelBuilder(config).shapes:
        if name == "head.bias":
            yield names.BERT_HEAD_BIAS, weight(name)
        if name != "head.bias" or not config.tied:
            yield from zip(their_names[name], names.split(name, weight(name), config), strict=True)


def _write_weights(tensors: Iterator[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    held = total = 0

    def flush() -> None:
        save_file(shard, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > shard_bytes:
            flush()
            held = 0
        # safetensors refuses views that share memory.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    count = len(written)
    files = [WEIGHTS] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, filename in enumerate(files):
        # safetensors creates files for their owner alone; give them the folder's permissions.
        (folder / str(number)).rename(folder / filename).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        weight_map = {
            name: filename for filename, inside in zip(files, written, strict=True) for name in inside
        }
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", "utf-8")
