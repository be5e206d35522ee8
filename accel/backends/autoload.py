"""Decides what importing the Ascend plug-in does, before torch is loaded."""

import os
import sys
from importlib.machinery import PathFinder

# The origin in the module spec of the simulator's torch_npu, which is no sign of hardware.
SIMULATED_ORIGIN = "accel's simulator"


def defer_vendor_autoload() -> None:
    """Keep a broken plug-in from making `import torch` raise: the npu backend can report a failure."""
    if "torch" not in sys.modules and PathFinder.find_spec("torch_npu") is not None:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
