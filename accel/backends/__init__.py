"""Choosing a backend. A backend's module is imported only when that backend is tried."""

from accel.backends.selection import accelerator_for, get_accelerator

__all__ = ["accelerator_for", "get_accelerator"]
