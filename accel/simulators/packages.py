"""The vendors' packages that `accel setup` keeps in accel's cache, apart from the user's environment."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from accel.backends.build import compiler
from accel.errors import BackendError
from accel.simulators.imports import CachedPackages

# What a build of torch brings that must match it. Its other needs are met by the installed torch's.
TORCH_MODULES = ("torch", "torchgen", "functorch", "triton", "nvidia", "cuda")
# torchvision's compiled operators load only beside the torch that it was built for. Without these two
# modules, which describe them, its models, transforms and datasets work all the same.
_NEED_TORCHVISIONS_OPERATORS = ("torchvision._meta_registrations", "torchvision._autograd_registrations")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    modules: tuple[str, ...]
    size: str
    with_dependencies: bool = False
    # Where to look if pip's own sources lack it.
    index: str | None = None

    @property
    def folder(self) -> Path:
        python = f"{sys.implementation.cache_tag}-{platform.machine()}"
        return cache_folder() / python / f"{self.name}-{self.version}"

    def is_fetched(self) -> bool:
        return self.folder.is_dir()

    def make_importable(self) -> None:
        CachedPackages(self.folder, self.modules)
        for name in _NEED_TORCHVISIONS_OPERATORS if self.name == "torch" else ():
            sys.modules.setdefault(name, ModuleType(name))

    def fetch(self, finish: Callable[[Path], None] | None = None) -> None:
        """The folder appears only when it is whole, and `finish` has added to it."""
        from filelock import FileLock

        if self.is_fetched():
            return
        draft = self.folder.with_name(f"{self.folder.name}.partial")
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.folder}.lock"):
                if self.is_fetched():
                    return
                print(f"Fetching {self.name} {self.version} ({self.size}) into {self.folder}", flush=True)
                try:
                    self._install(draft)
                    if finish:
                        finish(draft)
                    draft.rename(self.folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        except OSError as error:
            raise BackendError(
                f"Cannot write {self.folder}: {error.strerror}. Set ACCEL_CACHE to a disk with room."
            ) from None

    def _install(self, target: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--only-binary=:all:"]
        pip += ["--target", str(target), f"{self.name}=={self.version}"]
        pip += [] if self.with_dependencies else ["--no-deps"]
        for sources in [[], *([["--extra-index-url", self.index]] if self.index else [])]:
            shutil.rmtree(target, ignore_errors=True)
            done = subprocess.run(
                [*pip, *sources], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
            )
            if done.returncode == 0:
                return
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ").rstrip(".")
        raise BackendError(
            f"pip could not fetch {self.name} {self.version} for Python {platform.python_version()} on "
            f"{platform.machine()}: {cause}. Check that pip is installed and can reach its index."
        )


@dataclass(frozen=True)
class TorchBuild:
    folder: Path
    version: str
    has_cuda: bool

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


def torch_build(folder: Path | None = None) -> TorchBuild:
    """The torch in `folder`, or else the installed one. Nothing is imported."""
    if folder is None:
        spec = PathFinder.find_spec("torch") or find_spec("torch")
        if spec is None or spec.origin is None:
            raise BackendError("torch is not installed. Install it with `pip install torch`")
        folder = Path(spec.origin).parents[1]
    text = (folder / "torch" / "version.py").read_text("utf-8")
    version, cuda = (
        re.search(rf"^{key}\b.*= *['\"](.+)['\"]", text, re.M) for key in ("__version__", "cuda")
    )
    return TorchBuild(folder, version[1] if version else "unknown", cuda is not None)


def environment_digest() -> str:
    """Changes with the interpreter, the installed torch and the stubs' sources."""
    sources = sorted(path for pattern in ("*.cpp", "*.h") for path in Path(__file__).parent.rglob(pattern))
    facts = (sys.version, torch_build(), [source.read_bytes() for source in sources])
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def cache_folder() -> Path:
    if chosen := os.environ.get("ACCEL_CACHE"):
        return Path(chosen).expanduser().absolute() / "simulators"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel" / "simulators"


def why_no_stub() -> str | None:
    """What this machine lacks for running a vendor's library over a stub runtime."""
    if sys.platform != "linux":
        return "the vendor's libraries exist only for Linux"
    if compiler() is None:
        return "the stub runtime needs a C++ compiler, and none was found (install g++, or set CXX)"
    return None
