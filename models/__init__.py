"""GPT-2, GPT-NeoX, InternLM and BERT, written once for every backend and engine."""

from accel.models.builder import build_model, build_transformer_model, from_pretrained
from accel.models.generation import generate, stream
from accel.models.huggingface.writing import export
from accel.models.presets import model_config

__all__ = [
    "build_model",
    "build_transformer_model",
    "export",
    "from_pretrained",
    "generate",
    "model_config",
    "stream",
]
