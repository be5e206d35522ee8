"""Protects the user's files on Linux: in a private mount namespace, writes land in a scratch layer."""

import ctypes
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

DESCRIPTION = (
    "Whatever the script wrote went to a scratch layer and is gone, except in caches ({caches}) and under "
    "/dev. The network was not blocked."
)

_CLONE_NEWUSER, _CLONE_NEWNS = 0x10000000, 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_KERNEL_MOUNTS = [Path("/dev"), Path("/proc"), Path("/sys")]
# Nothing writes here, and an overlay would hide their sockets or slow every import.
_SYSTEM = [Path("/", name) for name in ("bin", "boot", "etc", "lib", "lib64", "run", "sbin", "snap")]
_MAX_LAYERS = 200


def enter(scratch: Path, caches: Sequence[Path]) -> None:
    """Move this single-threaded process into the namespace. Raises OSError if the system forbids it."""
    here, user, group = Path.cwd(), os.getuid(), os.getgid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", Path("/"), flags=_MS_REC | _MS_PRIVATE)

    # These still reach the real folders once others are mounted over their paths.
    real = {path: f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in (scratch, *caches)}
    mounts = _mount_points()
    covered: list[Path] = []
    for folder in islice(_whole_folders(Path("/"), mounts, here), _MAX_LAYERS):
        with suppress(OSError):  # It stays, and becomes read-only below.
            _cover(folder, Path(real[scratch], f"layer-{len(covered)}"))
            covered.append(folder)
    if not any(here.is_relative_to(folder) for folder in covered):
        raise OSError(f"no overlay can cover {here}")
    for path, source in real.items():
        _mount(source, path, flags=_MS_BIND | _MS_REC)
    _set_read_only(Path("/"), True, _AT_RECURSIVE)
    for path in (*covered, *real, *(m for m in mounts if any(map(m.is_relative_to, _KERNEL_MOUNTS)))):
        with suppress(OSError):  # It was read-only to begin with.
            _set_read_only(path, False)
    os.chdir(here)


def _mount_points() -> list[Path]:
    def unescaped(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))

    return [
        Path(unescaped(line.split()[4])) for line in Path("/proc/self/mountinfo").read_bytes().splitlines()
    ]


def _whole_folders(parent: Path, mounts: Sequence[Path], here: Path) -> Iterator[Path]:
    """The largest folders that an overlay can cover, the one that holds `here` first."""
    with suppress(OSError):
        for folder in sorted(parent.iterdir(), key=lambda child: not here.is_relative_to(child)):
            if folder in (*_KERNEL_MOUNTS, *_SYSTEM) or os.path.islink(folder) or not os.path.isdir(folder):
                continue
            holds_mount = any(mount != folder and mount.is_relative_to(folder) for mount in mounts)
            # A write copies up each folder below the overlay's top, which fails for one of another user's.
            below = [path for path in (here, *here.parents) if path != folder and path.is_relative_to(folder)]
            if holds_mount or not all(map(_is_own, below)):
                yield from _whole_folders(folder, mounts, here)
            else:
                yield folder


def _is_own(path: Path) -> bool:
    status = path.stat()
    return (status.st_uid, status.st_gid) == (os.getuid(), os.getgid())


def _cover(folder: Path, layer: Path) -> None:
    for part in ("upper", "work"):
        (layer / part).mkdir(parents=True, exist_ok=True)
    (layer / "upper").chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)
    # By descriptor, since a path may hold the commas and colons that separate options.
    lower = os.open(folder, os.O_PATH)
    try:
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={layer}/upper,workdir={layer}/work,userxattr"
        _mount("overlay", folder, "overlay", options=options)
    finally:
        os.close(lower)


def _mount(source: str, target: Path, system: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", *map(os.fsencode, (source, str(target), system)), ctypes.c_ulong(flags), options.encode())


def _set_read_only(path: Path, read_only: bool, flags: int = 0) -> None:
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY * read_only, _MOUNT_ATTR_RDONLY * (not read_only), 0, 0)
    numbers = map(ctypes.c_long, (_MOUNT_SETATTR, _AT_FDCWD))
    _call("syscall", *numbers, os.fsencode(path), ctypes.c_long(flags), attributes, ctypes.c_long(32))


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
