"""Exporting a model as a folder that Transformers loads, or its adapters as one that peft loads."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from accel.checkpoint import Checkpoint
from accel.errors import ModelError
from accel.models.auto import contents as transformers_contents
from accel.models.auto.builder import TransformersBuilder
from accel.models.auto.config import TransformersConfig
from accel.models.builder import ModelBuilder
from accel.models.config import ModelConfig
from accel.models.huggingface import contents as family_contents
from accel.models.huggingface.files import ADAPTER_CONFIG, GENERATION, Files
from accel.models.huggingface.writing import TensorFile, staged, write_json, write_weights
from accel.models.transformer import Transformer
from accel.plan.spelling import names_keywords


@names_keywords()
def export(
    model: Transformer | ModelBuilder | TransformersBuilder,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    shard_bytes: int = 2 * 10**9,
    checkpoint: str | os.PathLike[str] | None = None,
) -> None:
    """Write a folder that Transformers loads: fp32 weights, the config and the tokenizer's files.

    From a builder, at most one block's weights are in memory at a time. Low-rank adapters are merged into the
    weights. Call it on one rank.

    Args:
        model: One of accel's own models, or a builder from `build_transformer_model` or `from_transformers`.
        out: The folder, which must be new or empty. It appears whole or not at all.
        tokenizer: A folder or hub name to copy the tokenizer from. The default is where the model came from.
        shard_bytes: The size of the largest file of weights.
        checkpoint: What `engine.save` wrote, under any layout. Its weights are exported in place of the
            model's own.

    Example:
        ```python
        engine.save("checkpoint")
        if engine.rank == 0:
            accel.models.export(builder, "tuned", checkpoint="checkpoint")
        ```
    """
    if not isinstance(model, (Transformer, ModelBuilder, TransformersBuilder)):
        raise ModelError(
            f"export takes one of accel's own models or builders, not {type(model).__name__}. "
            "A Transformers model writes its own folder with save_pretrained."
        )
    config = model.config
    if config.soft_prompt:
        raise ModelError(
            "A Transformers model has no place for a soft prompt, and the other weights did not change. "
            "Use the prompt with `accel generate --from RUN`."
        )
    if checkpoint is not None:
        saved = Checkpoint(os.path.expanduser(checkpoint))
        saved.verify()
        model = (ModelBuilder(model.config) if isinstance(model, Transformer) else model).with_checkpoint(
            saved
        )
    with staged(out) as folder:
        _copy_tokenizer(config, tokenizer, folder)
        if isinstance(model, TransformersBuilder):
            transformers_contents.save_config(model.config, folder)
            tensors = transformers_contents.tensors(model)
        else:
            family_contents.save_config(model.config, folder)
            tensors = family_contents.tensors(model.config, _weights_of(model))
        write_weights(tensors, folder, shard_bytes)


def export_adapter(
    builder: ModelBuilder | TransformersBuilder,
    out: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None,
) -> str | None:
    """Returns the Hugging Face model that the adapter goes on, or None where that is a run's checkpoint."""
    config = builder.config
    if config.task != "lm" or not config.origins:
        why = "was not trained --from a model" if config.task == "lm" else "has a head of its own"
        raise ModelError(f"This run {why}, so an adapter alone would not give its outputs. Add --merge.")
    base = None if Path(config.origins[0], "manifest.json").is_file() else config.origins[0]
    if isinstance(builder, TransformersBuilder):
        adapter = transformers_contents.adapter(builder)
    else:
        adapter = family_contents.adapter(builder, base)
    with staged(out) as folder:
        _copy_tokenizer(config, tokenizer, folder)
        file = TensorFile(folder / "0")
        for layer, (down, up) in adapter.matrices.items():
            file.add(f"base_model.model.{layer}.lora_A.weight", down)
            file.add(f"base_model.model.{layer}.lora_B.weight", up)
        file.finish(folder / "adapter_model.safetensors")
        write_json(
            folder / ADAPTER_CONFIG,
            {
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
                "base_model_name_or_path": base,
                "r": config.lora,
                "lora_alpha": config.lora_alpha,
                "target_modules": adapter.targets,
                "fan_in_fan_out": adapter.transposed,
                "inference_mode": True,
            },
        )
    return base


def _copy_tokenizer(
    config: ModelConfig | TransformersConfig, tokenizer: str | os.PathLike[str] | None, folder: Path
) -> None:
    """With it, for a language model, the settings of generation."""
    if tokenizer is None and not config.origins:
        return
    files = Files(config.origins[0] if tokenizer is None else tokenizer)
    paths = files.tokenizer_files()
    if tokenizer is not None and not paths:
        raise ModelError(f"{tokenizer} has no tokenizer files. Give a folder with tokenizer.json.")
    generation = files.find(GENERATION) if paths and config.task == "lm" else None
    for path in [*paths, generation] if generation else paths:
        shutil.copyfile(path, folder / path.name)


def _weights_of(model: Transformer | ModelBuilder) -> Callable[[str], Tensor]:
    if isinstance(model, ModelBuilder):
        return model.weight
    expected, held = ModelBuilder(model.config).shapes, dict(model.named_parameters())

    def weight(name: str) -> Tensor:
        parameter = held.get(name)
        if (
            parameter is None
            or parameter.is_meta
            or type(parameter.data) is not Tensor
            or parameter.shape != expected[name]
        ):
            raise ModelError(
                f"This process does not hold the whole of {name}. Save the engine, and pass the folder as "
                "`checkpoint`."
            )
        return parameter.detach().cpu().float()

    return weight
