"""Operations that a backend may fuse. Models call these and never ask which backend they are on."""

from accel.ops import chunked_loss, reference
from accel.ops.dispatch import dispatched
from accel.ops.layers import Linear, VocabularyHead
from accel.ops.reference import IGNORED

gelu = dispatched(reference.gelu)
layer_norm = dispatched(reference.layer_norm)
linear = dispatched(reference.linear)
linear_cross_entropy = dispatched(chunked_loss.linear_cross_entropy)
rms_norm = dispatched(reference.rms_norm)
rotary = dispatched(reference.rotary)
swiglu = dispatched(reference.swiglu)

__all__ = [
    "IGNORED",
    "Linear",
    "VocabularyHead",
    "gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "swiglu",
]
