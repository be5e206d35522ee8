"""Tells the user's own lines from those of libraries, and from torch's and the simulator's plumbing."""

import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from accel.simulators.packages import cache_folder

_ACCEL = Path(__file__).parents[1]
_VENDORS_PACKAGES = ("torch", "torch_npu")
_LIBRARIES = (
    f"{_ACCEL}/",
    f"{cache_folder()}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib", "scripts")),
)


class Place(NamedTuple):
    file: str
    line: int


def stack() -> Iterator[FrameType]:
    """The frames of the caller, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_place() -> Place | None:
    """The user's innermost line that is running now."""
    return next((place for place in map(place_of, stack()) if is_users(place.file)), None)


def callers(places: Iterable[Place] | None = None) -> list[Place]:
    """The user's innermost line, then the line of a library that it led to, if there is one.

    `places` come innermost first, and by default are those that are running now.
    """
    places = map(place_of, stack()) if places is None else places
    shown = [place for place in places if not is_plumbing(place.file)]
    own = next((place for place in shown if is_users(place.file)), None)
    return shown[:1] if own is None or own is shown[0] else [own, shown[0]]


def place_of(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno)


@cache
def is_users(path: str) -> bool:
    return not (is_plumbing(path) or path.startswith(_LIBRARIES) or "-packages/" in path)


@cache
def is_plumbing(path: str) -> bool:
    folders = [_ACCEL / "simulators", _ACCEL / "rehearsal", _ACCEL / "backends" / "redirect"]
    files = (getattr(sys.modules.get(package), "__file__", None) for package in _VENDORS_PACKAGES)
    folders += [Path(file).parent for file in files if file]
    generated = path.startswith("<") and not path.startswith(("<stdin", "<ipython"))
    runs_the_script = path == str(_ACCEL / "processes.py")
    return generated or runs_the_script or path.startswith(tuple(f"{folder}/" for folder in folders))
