"""GPT-2, GPT-NeoX, InternLM and BERT, written for every backend, and a loader of Transformers' models."""

from accel.models.auto.builder import from_transformers
from accel.models.builder import build_model, build_transformer_model, from_pretrained
from accel.models.config import ModelConfig
from accel.models.exporting import export
from accel.models.generation import generate, stream
from accel.models.presets import model_config

__all__ = [
    "ModelConfig",
    "build_model",
    "build_transformer_model",
    "export",
    "from_pretrained",
    "from_transformers",
    "generate",
    "model_config",
    "stream",
]
