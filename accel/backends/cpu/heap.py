"""Keeping freed memory for the next step, instead of faulting in fresh pages for every large tensor."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from accel.backends.build import BuildError, Target, load_library
from accel.backends.cpu.library import switched_off

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """By accel's tensor heap, or else by glibc's settings. A user's own choice of those stands."""
    chosen = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if sys.platform != "linux" or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if not _install_tensor_heap() and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _install_tensor_heap() -> bool:
    # Its reserved addresses would use up a limit on them.
    if switched_off() or psutil.Process().rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY:
        return False
    home = Path(torch.__file__).parent
    flags = (
        *("-std=c++20", "-O1", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"),
        *(f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"),
    )
    version = f"{torch.__version__} {torch.version.git_version}"
    target = Target("tensor-heap", (Path(__file__).with_name("tensor_heap.cpp"),), flags, version)
    with suppress(BuildError):
        return bool(load_library(target).install(ctypes.c_size_t(psutil.virtual_memory().total)))
    return False
