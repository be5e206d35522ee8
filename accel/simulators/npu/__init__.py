"""The driver of `sim-npu`: the real torch_npu over a stub of the CANN runtime, or else a stand-in for it."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from accel.errors import BackendError
from accel.simulators.npu.stand_in import finder
from accel.simulators.packages import TORCH_MODULES, Package, torch_build, why_no_stub
from accel.simulators.profiles import Profile, chosen_profile
from accel.simulators.stub import Stub

STAND_IN_VARIABLE = "ACCEL_SIM_STAND_IN"
PROFILES = {
    "910a": Profile("910a", "Ascend910A", 32 * 2**30, 1, has_float64=False, has_bf16=False, saturates=True),
    "910b2": Profile("910b2", "Ascend910B2", 64 * 2**30, 2, has_float64=False),
}
# torch_npu runs only beside a CPU build of its own release, and the stub is written for this one.
_TORCH = Package("torch", "2.13.0+cpu", TORCH_MODULES, "800 MB", index="https://download.pytorch.org/whl/cpu")
_TORCH_NPU = Package("torch-npu", "2.13.0", ("torch_npu", "torchnpugen"), "150 MB")
_CANN_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi", "nnopbase")


def profile() -> Profile:
    return chosen_profile(PROFILES, "910b2")


def set_up() -> None:
    if problem := why_no_stub():
        raise BackendError(
            f"The real torch_npu cannot run here: {problem}. sim-npu still runs on its stand-in."
        )
    _TORCH_NPU.fetch(_add_toolkit)
    if torch_build().version != _TORCH.version:
        _TORCH.fetch()


def is_set_up() -> bool:
    """The stand-in counts, where this release of torch can hold it."""
    return not why_stand_in() or torch_build().release >= (2, 11)


def watch_host_fallbacks(listener: Callable[[str], None]) -> None:
    """Tell `listener` of each operator that the real torch_npu runs on the host."""
    installer().install().watch_fallbacks(listener)


def fetched_torch() -> Package | None:
    """The build in accel's cache, where it takes the installed one's place."""
    return _TORCH if _TORCH.is_fetched() and torch_build().version != _TORCH.version else None


@cache
def why_stand_in() -> str | None:
    """Why the real torch_npu is not used. A process keeps its first answer."""
    if os.environ.get(STAND_IN_VARIABLE, "").strip() not in ("", "0"):
        return f"{STAND_IN_VARIABLE} is set"
    if finder.is_required():
        return "simulate() loaded it first"
    if problem := why_no_stub():
        return problem
    installed = torch_build().version
    if not _TORCH_NPU.is_fetched() or not (installed == _TORCH.version or _TORCH.is_fetched()):
        return "`accel setup sim-npu` has not fetched the real one"
    if installed != _TORCH.version and "torch" in sys.modules:
        return f"torch {installed} was imported first, and the real one needs {_TORCH.version}"
    return None


def prepare(whole_process: bool) -> None:
    card = profile()
    if why_stand_in():
        finder.offer(to_libraries=whole_process)
    else:
        stub().configure(card)


def install() -> None:
    installer().install()


def installer() -> ModuleType:
    return import_module(f"accel.simulators.npu.{'stand_in.install' if why_stand_in() else 'driver'}")


@cache
def stub() -> Stub:
    if "torch_npu" in sys.modules:
        raise BackendError("this process already uses torch_npu. Set ACCEL_BACKEND=sim-npu before it starts")
    toolkit = _TORCH_NPU.folder / "toolkit"
    files = (Path(__file__).with_name("runtime.cpp"), toolkit / "kernels.inc")
    loaded = Stub("libascendcl.so", files, [f"-I{toolkit}"])
    for name in _CANN_LIBRARIES:
        loaded.answer_to(f"lib{name}.so")
    if torch_build().version != _TORCH.version:
        _TORCH.make_importable()
    _TORCH_NPU.make_importable()
    # Without the queue, each operator and collective runs in the thread that asks for it.
    os.environ.update(
        ASCEND_HOME_PATH=str(toolkit), ASCEND_OPP_PATH=str(toolkit / "opp"), TASK_QUEUE_ENABLE="0"
    )
    # `install` imports it, once torch is whole.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    return loaded


def _add_toolkit(folder: Path) -> None:
    """The folders that torch_npu expects of a toolkit, and the names of the kernels that it looks up."""
    toolkit = folder / "toolkit"
    for name in ("opp", "runtime", "compiler"):
        (toolkit / name).mkdir(parents=True)
    library = (folder / "torch_npu" / "lib" / "libtorch_npu.so").read_bytes()
    kernels = {name.decode() for name in re.findall(rb"(aclnn\w+?)GetWorkspaceSize\0", library)}
    lines = (f"REFUSE({name}) REFUSE({name}GetWorkspaceSize)\n" for name in sorted(kernels))
    (toolkit / "kernels.inc").write_text("".join(lines), "ascii")
