"""Makes `import torch_npu` give the stand-in while sim-npu is selected."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType

from accel.backends.autoload import SIMULATED_ORIGIN

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", str(Path(__file__).parents[3] / "backends"))


class _Finder:
    # Libraries remember whether they found a card, so they are told only where no other backend will follow.
    open_to_libraries = False
    required = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch_npu" or not is_selected():
            return None
        importer = _importing_file()
        if not self.open_to_libraries and any(folder in importer for folder in _LIBRARY_FOLDERS):
            return None
        return ModuleSpec(name, self, origin=SIMULATED_ORIGIN, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        import_module("accel.simulators.startup").load("sim-npu")
        import_module("accel.simulators.npu.stand_in.importable").fill(module)


_FINDER = _Finder()


def offer(to_libraries: bool) -> None:
    _FINDER.open_to_libraries |= to_libraries
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def is_selected() -> bool:
    return _FINDER.open_to_libraries or os.environ.get("ACCEL_BACKEND", "").strip().lower() == "sim-npu"


def require() -> None:
    """Prefer the stand-in, if sim-npu has yet to load: only it can step aside for another backend."""
    _FINDER.required = True


def is_required() -> bool:
    return _FINDER.required


def _importing_file() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""
