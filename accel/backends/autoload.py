"""Decides what importing the Ascend plug-in does, before torch is loaded."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType

# The origin in the module spec of the simulator's torch_npu, which is no sign of hardware.
SIMULATED_ORIGIN = "accel's simulator"
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", os.path.dirname(__file__))


def defer_vendor_autoload() -> None:
    """Keep a broken plug-in from making `import torch` raise: the npu backend can report a failure."""
    if "torch" not in sys.modules and PathFinder.find_spec("torch_npu") is not None:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    if simulator_is_selected():
        offer_stand_in()


def simulator_is_selected() -> bool:
    return os.environ.get("ACCEL_BACKEND", "").strip().lower() == "sim-npu"


def offer_stand_in() -> None:
    if not any(isinstance(finder, _StandInImporter) for finder in sys.meta_path):
        sys.meta_path.insert(0, _StandInImporter())


class _StandInImporter:
    """While the simulator is selected, the user's `import torch_npu` gives its stand-in.

    Libraries that look for torch_npu do not find it: they would remember the answer, and act on it in later
    runs on other backends.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch_npu" or not simulator_is_selected():
            return None
        asker: FrameType | None = sys._getframe(1)
        while asker is not None and "importlib" in asker.f_code.co_filename:
            asker = asker.f_back
        if asker is not None and any(folder in asker.f_code.co_filename for folder in _LIBRARY_FOLDERS):
            return None
        return ModuleSpec(name, self, origin=SIMULATED_ORIGIN, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        import_module("accel.backends.sim_npu.importable").fill(module)
