"""Writing a model's low-rank adapters as a folder that peft loads onto the Transformers model."""

import os
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, contiguous_format

from accel.errors import ModelError
from accel.models import lora
from accel.models.builder import ModelBuilder
from accel.models.huggingface import names
from accel.models.huggingface.configs import WRITTEN_AS
from accel.models.huggingface.files import CONFIG, Files
from accel.models.huggingface.writing import staged, write_json

ADAPTER_CONFIG = "adapter_config.json"


def export_adapter(
    builder: ModelBuilder, out: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None
) -> str | None:
    """Returns the Hugging Face model that the adapter goes on, or None where that is a run's checkpoint."""
    config = builder.config
    if config.task != "lm" or not config.origins:
        why = "was not trained --from a model" if config.task == "lm" else "has a head of its own"
        raise ModelError(f"This run {why}, so an adapter alone would not give its outputs. Add --merge.")
    base = None if Path(config.origins[0], "manifest.json").is_file() else config.origins[0]
    model_type = (Files(base).read_json(CONFIG) or {})["model_type"] if base else WRITTEN_AS[config.family]
    their_names = names.tensor_names(model_type, config)
    tensors: dict[str, Tensor] = {}
    for name in (name for name in builder.shapes if lora.DOWN in name):
        layer, up = name.partition(lora.DOWN)[0], builder.weight(name.replace(lora.DOWN, lora.UP))
        # Their q, k and v share the first matrix of our fused one, and each take rows of the second.
        ups = [up] if model_type == "internlm2" else names.split_outputs(name, up, config)
        for theirs, part in zip(their_names[f"{layer}.weight"], ups, strict=True):
            module = f"base_model.model.{theirs.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = builder.weight(name).clone()
            tensors[f"{module}.lora_B.weight"] = part.clone(memory_format=contiguous_format)
    with staged(out, config, tokenizer) as folder:
        save_file(tensors, file := folder / "adapter_model.safetensors", metadata={"format": "pt"})
        file.chmod(folder.stat().st_mode & 0o666)
        write_json(
            folder / ADAPTER_CONFIG,
            {
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
                "base_model_name_or_path": base,
                "r": config.lora,
                "lora_alpha": config.lora_alpha,
                "target_modules": sorted({key.split(".")[-3] for key in tensors}),
                "fan_in_fan_out": config.family == "gpt2",
                "inference_mode": True,
            },
        )
    return base
