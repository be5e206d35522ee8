"""Keeps a broken Ascend plug-in from making `import torch` itself raise."""

import os
import sys
from importlib.machinery import PathFinder


def defer_vendor_autoload() -> None:
    """Where torch_npu is installed, leave its import to the npu backend, which can report a failure."""
    if "torch" not in sys.modules and PathFinder.find_spec("torch_npu") is not None:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
