"""`accel compare`: runs side by side."""

from accel.launchers.compare import run

__all__ = ["run"]
