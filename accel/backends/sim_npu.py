"""The released home of these names. They are defined in `accel.simulators`."""

import torch  # noqa: F401  # First, since importing it may load the simulator, which needs the modules below.

from accel.simulators.npu.accelerator import SimulatedNpuAccelerator, simulate
from accel.simulators.rules import RuleError, RuleWarning

__all__ = ["RuleError", "RuleWarning", "SimulatedNpuAccelerator", "simulate"]
