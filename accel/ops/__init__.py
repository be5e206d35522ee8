"""Operations that a backend may fuse. Models call these and never ask which backend they are on."""

from accel.ops.head import VocabularyHead
from accel.ops.reference import IGNORED, gelu, layer_norm, linear_cross_entropy, rms_norm, rotary, swiglu

__all__ = ["IGNORED", "VocabularyHead", "gelu", "layer_norm", "linear_cross_entropy", "rms_norm", "rotary", "swiglu"]
