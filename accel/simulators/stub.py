"""A vendor's runtime over host memory, compiled on first use. `native/runtime.h` is its other side."""

import ctypes
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from accel.backends.build import BuildError, Target, cached_path, load_library
from accel.errors import BackendError
from accel.simulators.profiles import Profile, device_count

_HEADER = Path(__file__).parent / "native" / "runtime.h"
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)


class Stub:
    def __init__(self, soname: str, files: Iterable[Path], flags: Iterable[str] = ()) -> None:
        """A library that asks for `soname` from now on gets this one."""
        flags = ("-std=c++17", "-O1", "-Wl,-Bsymbolic", f"-Wl,-soname,{soname}", *flags)
        self._target = Target(soname.partition(".")[0], (_HEADER, *files), flags)
        self.library = _load(self._target)
        # Again, so that its functions come before those of any library loaded later.
        ctypes.CDLL(self.library._name, ctypes.RTLD_GLOBAL)
        self.library.accel_launches.restype = ctypes.c_long

    def answer_to(self, soname: str) -> None:
        """Load an empty library of that name, in which a look-up goes on to this one."""
        flags = (f"-Wl,-soname,{soname}", "-Wl,--no-as-needed", self.library._name)
        _load(Target(soname.partition(".")[0], (), flags, str(cached_path(self._target))))

    def configure(self, profile: Profile) -> None:
        name, size = profile.device_name.encode(), ctypes.c_size_t(profile.memory)
        self.library.accel_configure(name, device_count(), size, profile.generation)

    def launches(self) -> int:
        """How often this thread has tried to run code on the card. It also clears the last error."""
        return self.library.accel_launches()

    def objection(self, vendors_kernel: Callable[[], object]) -> Exception | None:
        """What a vendor's kernel raises before it gets as far as a launch, which never computes anything."""
        launches = self.launches()
        self.library.accel_only_check(True)
        try:
            vendors_kernel()
        except Exception as error:
            return error if self.launches() == launches else None
        finally:
            self.library.accel_only_check(False)
            self.launches()
        return None

    def connect(self, collectives: Any) -> None:
        """Have the stub's collective functions call the methods of `collectives`."""

        def call(operation: bytes, arguments: Any, count: int) -> int:
            method: Callable[..., None] = getattr(collectives, operation.decode())
            try:
                with collectives.context():
                    method(*arguments[:count])
            except BaseException as error:  # It cannot pass through C, so the vendor's library reports it.
                self.library.accel_set_error(f"{type(error).__name__}: {error}".encode(errors="replace"))
                return 0
            return 1

        self._callback = _CALLBACK(call)
        self.library.accel_connect(self._callback)


def _load(target: Target) -> ctypes.CDLL:
    try:
        return load_library(target)
    except BuildError as error:
        raise BackendError(
            f"The stub runtime did not compile: {error}. Set CXX to a C++17 compiler"
        ) from None
