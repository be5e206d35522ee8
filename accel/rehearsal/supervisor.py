"""The process above a rehearsal's ranks. It protects the user's files, starts the ranks and sees them end."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from accel.rehearsal import overlay, scratch_copy
from accel.rehearsal.journal import Journal, JournalWriter
from accel.rehearsal.process import end_process_tree, python_command, read_job
from accel.rehearsal.rank import COPY_FOLDER, caches, write_failure
from accel.simulators import startup

# Set it to 0 to use the scratch copy, where a file system misbehaves under an overlay.
OVERLAY_VARIABLE = "ACCEL_REHEARSE_OVERLAY"
# Libraries write here as they are imported, which the scratch copy's guard would refuse.
_OTHER_CACHES = (
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "MPLCONFIGDIR",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
)
_PR_SET_CHILD_SUBREAPER = 36


def main(folder: str) -> None:
    startup.cancel()
    scratch = Path(folder)
    job = read_job(scratch)
    script = job.program[0] if job.program[0] == "-m" else os.path.abspath(job.program[0])
    (scratch / "protection").write_text(_protect(scratch), "utf-8", errors="replace")
    if sys.platform == "linux":
        # So that a process whose parent has ended is still found below this one.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for rank in range(job.nproc or 1):
        threading.Thread(target=_run_rank, args=(scratch, script, rank), daemon=True).start()
    sys.stdin.read()
    end_process_tree(os.getpid())


def _protect(scratch: Path) -> str:
    kept = caches()
    for cache in kept:
        with suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    kept = [cache for cache in kept if cache.is_dir()]
    names = ", ".join(str(cache).replace(os.path.expanduser("~/"), "~/", 1) for cache in kept) or "none"
    # Sockets and locks go here, which an overlay of another user's folder might not take.
    (scratch / "tmp").mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch / "tmp")
    cause = _why_no_overlay(scratch, kept)
    if cause is None:
        overlay.enter(scratch, kept)
        return overlay.DESCRIPTION.format(caches=names)
    scratch_copy.make(Path.cwd(), scratch / COPY_FOLDER)
    os.chdir(scratch / COPY_FOLDER)
    os.environ["PWD"] = os.getcwd()
    os.environ.update({name: str(scratch / "tmp" / name) for name in _OTHER_CACHES})
    return scratch_copy.DESCRIPTION.format(cause=cause, caches=names)


def _why_no_overlay(scratch: Path, kept: list[Path]) -> str | None:
    if sys.platform != "linux":
        return "only Linux has overlays"
    if os.environ.get(OVERLAY_VARIABLE) == "0":
        return f"{OVERLAY_VARIABLE} is 0"
    # Tried in a child, because a process cannot leave a namespace that turned out to be of no use.
    if not (child := os.fork()):
        try:
            overlay.enter(scratch, kept)
            os._exit(0)
        finally:
            os._exit(1)
    return "this machine allows no private overlay" if os.waitpid(child, 0)[1] else None


def _run_rank(scratch: Path, script: str, rank: int) -> None:
    job, path = read_job(scratch), scratch / f"{rank}.jsonl"
    journal = JournalWriter(path, job.backend)
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if job.nproc else {}
    command = python_command("rank", str(scratch), script, str(rank))
    code = subprocess.run(command, env={**os.environ, **place}, stdin=subprocess.DEVNULL).returncode
    written = Journal(path)
    written.read_on()
    if code and written.all("start") and not written.all("finished"):
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        write_failure(journal, "breaks", "exit", f"The script {how}.", [])
    journal.write("exit", code=code)
