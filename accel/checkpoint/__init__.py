"""The one checkpoint format, which knows nothing of engines. docs/checkpoints.md describes it."""

from accel.checkpoint.reader import Checkpoint

__all__ = ["Checkpoint"]
