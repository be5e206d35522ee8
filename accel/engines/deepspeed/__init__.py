"""ZeRO 0 to 3 and offload through DeepSpeed."""

from accel.engines.deepspeed.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
