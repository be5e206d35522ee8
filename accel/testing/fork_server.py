"""Imported first by the process that ranks are forked from. It serves every backend, so it loads no simulator."""

from accel.simulators import startup

startup.cancel()
