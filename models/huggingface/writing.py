"""Writing a folder that Transformers loads."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from accel.errors import ModelError
from accel.models import lora
from accel.models.builder import ModelBuilder
from accel.models.config import ModelConfig
from accel.models.huggingface import names
from accel.models.huggingface.configs import WRITTEN_AS, write_config
from accel.models.huggingface.files import CONFIG, GENERATION, INDEX, WEIGHTS, Files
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
    all. From a builder, one shard at a time is in memory. Low-rank adapters are merged into the weights.
    """
    if not isinstance(model, (Transformer, ModelBuilder)):
        raise ModelError(f"export takes one of accel's own models, not {type(model).__name__}.")
    config = model.config
    if config.soft_prompt:
        raise ModelError(
            "A Transformers model has no place for a soft prompt, and the other weights did not change. "
            "Use the prompt with `accel generate --from RUN`."
        )
    weight = _weights_of(model)
    if config.lora:
        weight = lora.merged(config, list(ModelBuilder(config).shapes), weight)
    with staged(out, config, tokenizer) as folder:
        _write_weights(_their_tensors(replace(config, lora=0), weight), folder, shard_bytes)
        write_json(folder / CONFIG, write_config(config))


@contextmanager
def staged(
    out: str | os.PathLike[str], config: ModelConfig, tokenizer: str | os.PathLike[str] | None
) -> Iterator[Path]:
    """A folder to fill, which then gains the tokenizer's files and becomes `out`."""
    out = Path(os.path.abspath(os.path.expanduser(out)))
    staging = out.parent / f".export-{uuid4().hex}"
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(
                f"{out} already holds something, which is never overwritten. Choose another --out."
            )
        copies = _tokenizer_files(config, tokenizer)
        staging.mkdir(parents=True)
        yield staging
        for path in copies:
            shutil.copyfile(path, staging / path.name)
        staging.replace(out)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {out}: {error}. Free some space, or choose another --out.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _tokenizer_files(config: ModelConfig, tokenizer: str | os.PathLike[str] | None) -> list[Path]:
    """With them, for a language model, the settings of generation."""
    if tokenizer is None and not config.origins:
        return []
    files = Files(config.origins[0] if tokenizer is None else tokenizer)
    paths = files.tokenizer_files()
    if tokenizer is not None and not paths:
        raise ModelError(f"{tokenizer} has no tokenizer files. Give a folder with tokenizer.json.")
    generation = files.find(GENERATION) if paths and config.task == "lm" else None
    return [*paths, generation] if generation else paths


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
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", "utf-8")
