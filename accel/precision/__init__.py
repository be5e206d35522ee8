"""What each precision means for weights, arithmetic and the loss scale."""

from accel.precision.formats import compute_format, half_dtype
from accel.precision.scaler import LossScaler

__all__ = ["LossScaler", "compute_format", "half_dtype"]
