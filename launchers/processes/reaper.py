"""A small process that outlives the launcher, however that ends, and clears up after it.

It reads lines of process-group ids from a pipe. When the pipe closes, it kills the groups of the last
line and removes the job's scratch folder. It runs as a script, so it imports only the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


class Reaper:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="accel-job-"))
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._process.wait()

    def watch(self, groups: Iterable[int]) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(" ".join(map(str, groups)).encode() + b"\n")

    def close(self) -> None:
        """Returns once the reaper has done its work and gone."""
        self._process.communicate()


def signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


if __name__ == "__main__":
    # Fork again, so that the launcher's only children are its ranks.
    if os.fork() == 0:
        lines = ["", *sys.stdin]
        signal_groups(map(int, lines[-1].split()), signal.SIGKILL)
        shutil.rmtree(sys.argv[1], ignore_errors=True)
