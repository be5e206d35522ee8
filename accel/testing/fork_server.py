"""Imported first by the process that ranks fork from, which serves all backends and loads no simulator."""

from accel.simulators import startup

startup.cancel()
