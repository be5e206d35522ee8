"""The driver of `sim-cuda`: torch's real CUDA build, over a stub of NVIDIA's runtime."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path

from accel.errors import BackendError
from accel.simulators.packages import TORCH_MODULES, Package, TorchBuild, torch_build, why_no_stub
from accel.simulators.profiles import Profile, chosen_profile
from accel.simulators.stub import Stub

# Memory is what the driver reports, which is a little under the size in the name.
PROFILES = {
    "v100": Profile("v100", "Tesla V100-SXM2-32GB", 32494 * 2**20, generation=70),
    "a100": Profile("a100", "NVIDIA A100-SXM4-80GB", 81153 * 2**20, generation=80),
    "h100": Profile("h100", "NVIDIA H100 80GB HBM3", 81079 * 2**20, generation=90),
}
_DRIVER = "libcuda.so.1"
_OLDEST_TORCH = (2, 11)
_TORCH = Package("torch", "2.14.1", TORCH_MODULES, "5.5 GB", with_dependencies=True)


def profile() -> Profile:
    return chosen_profile(PROFILES, "a100")


def set_up() -> None:
    if problem := why_no_stub():
        raise BackendError(f"sim-cuda cannot run here: {problem}.")
    if not _suits(torch_build()):
        _TORCH.fetch()


def is_set_up() -> bool:
    return not why_no_stub() and (_suits(torch_build()) or _TORCH.is_fetched())


def watch_host_fallbacks(listener: Callable[[str], None]) -> None:
    """CUDA has none: an operator without a kernel fails."""


def fetched_torch() -> Package | None:
    """The build in accel's cache, where it takes the installed one's place."""
    return _TORCH if _TORCH.is_fetched() and not _suits(torch_build()) else None


def prepare(whole_process: bool) -> None:
    card = profile()
    stub().configure(card)


def install() -> None:
    import_module("accel.simulators.cuda.driver").install()


@cache
def stub() -> Stub:
    if problem := why_no_stub():
        raise BackendError(problem)
    build = _choose_torch()
    if _real_driver_is_loaded():
        raise BackendError(
            "this process has loaded NVIDIA's real driver. Start it with `accel launch --backend sim-cuda`"
        )
    sources = [Path(__file__).with_name(name) for name in ("runtime.cpp", "rebind.cpp")]
    loaded = Stub(_DRIVER, sources, [*(f"-I{folder}" for folder in _headers(build)), "-ldl"])
    if "torch" in sys.modules:
        loaded.library.accel_rebind(ctypes.c_void_p(loaded.library._handle), b"/torch/lib/")
    # A user's Triton kernels run in its interpreter. torch's own would only replace ours.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    return loaded


def _real_driver_is_loaded() -> bool:
    try:
        ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _suits(build: TorchBuild) -> bool:
    return build.has_cuda and build.release >= _OLDEST_TORCH and len(_headers(build)) > 1


def _headers(build: TorchBuild) -> list[Path]:
    """The runtime's wheel has the declarations, and Triton's has the files that they include."""
    runtimes = sorted(build.folder.glob("nvidia/*/include/cuda_runtime_api.h"))
    return [
        header.parent for header in (*runtimes[:1], *build.folder.glob("triton/backends/nvidia/include/crt"))
    ]


def _choose_torch() -> TorchBuild:
    installed = torch_build()
    if _suits(installed):
        return installed
    need = f"it needs a CUDA build of torch 2.11 or later from pip, and torch {installed.version} is not one"
    if not _TORCH.is_fetched():
        raise BackendError(f"{need}. `accel setup sim-cuda` fetches one into accel's cache")
    if "torch" in sys.modules:
        raise BackendError(
            f"{need}. For the one in accel's cache, start the script with `accel launch --backend sim-cuda`"
        )
    _TORCH.make_importable()
    return torch_build(_TORCH.folder)
