"""Reports the user's imports of libraries that need CUDA, and goes on with a substitute."""

import builtins
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any

from accel.backends.base import Accelerator
from accel.backends.redirect import is_cuda
from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.watching.frames import expects
from accel.rehearsal.watching.substitutes import ADVICE, Substitute
from accel.simulators.callers import is_users, stack
from accel.simulators.imports import AfterImport

_EXTENSIONS = "torch.utils.cpp_extension"


class CudaImports:
    def __init__(self, journal: JournalWriter, hw: Accelerator) -> None:
        self._journal, self._hw = journal, hw
        self._has_cuda = is_cuda(hw)
        self._is_real_card = hw.device_type != "cpu" and not hw.capabilities.simulated

    def install(self) -> None:
        if self._has_cuda and self._is_real_card:
            return
        os.environ.setdefault("TRITON_INTERPRET", "1")
        usual = builtins.__import__

        # A finder would not be asked for what torch has already imported.
        def watched(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            package = name.partition(".")[0]
            is_watched = not level and package in ADVICE and is_users(sys._getframe(1).f_code.co_filename)
            if is_watched and self._needs_substitute(package):
                return Substitute(name if fromlist else package)
            return usual(name, globals, locals, fromlist, level)

        builtins.__import__ = watched
        AfterImport(_EXTENSIONS, self._watch_extensions)

    def _needs_substitute(self, package: str) -> bool:
        spec = find_spec(package)
        if spec and (self._is_real_card or is_users(spec.origin or "<namespace>")):
            return False
        # Triton has an interpreter. The others are compiled for a card.
        runs_here = spec is not None and package == "triton"
        if runs_here and self._has_cuda:
            return False
        users = (frame for frame in stack() if is_users(frame.f_code.co_filename))
        importing = [
            frame for number, frame in enumerate(users) if not number or frame.f_code.co_name == "<module>"
        ]
        if any(expects(frame, ModuleNotFoundError) for frame in importing):
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
        self._report(package, ADVICE[package])
        return not runs_here

    def _report(self, what: str, advice: str) -> None:
        if self._has_cuda:
            message = f"{what} cannot run on the simulator. Plain PyTorch took its place where it could."
            self._journal.report("not-simulated", "import", message)
        elif self._hw.device_type != "cpu":
            self._journal.report("breaks", "import", f"{what} needs CUDA, which this card lacks. {advice}")

    def _watch_extensions(self) -> None:
        module = sys.modules[_EXTENSIONS]
        for name in ("load", "load_inline"):
            setattr(module, name, self._without_cuda_sources(getattr(module, name)))

    def _without_cuda_sources(self, build: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(build)
        def watched(name: str, *args: Any, **kwargs: Any) -> Any:
            sources = kwargs.get("sources", args[0] if args else ())
            files = [sources] if isinstance(sources, str) else sources
            inline = kwargs.get("cuda_sources") or (build.__name__ == "load_inline" and any(args[1:2]))
            if not inline and not any(str(file).endswith((".cu", ".cuh")) for file in files):
                return build(name, *args, **kwargs)
            if expects(sys._getframe(1), OSError):
                raise OSError("CUDA_HOME environment variable is not set.")
            self._report(f"The extension {name}", "Write its operators in PyTorch, or port them to Ascend C.")
            return Substitute(name)

        return watched
