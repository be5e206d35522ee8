"""What a rehearsed process tells its parent: lines of JSON, written at once so that they outlast a crash."""

import json
import os
import time
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accel.rehearsal.findings import Finding
from accel.simulators.callers import Place, callers

Entry = dict[str, Any]


class JournalWriter:
    def __init__(self, path: Path, backend: str) -> None:
        self.backend = backend
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._owner = os.getpid()
        self.last_written = time.monotonic()
        self._counts: Counter[Finding] = Counter()
        self._first: dict[Finding, Finding] = {}

    @property
    def is_forked(self) -> bool:
        """Whether this is a forked process, such as a DataLoader's worker. Those write nothing."""
        return os.getpid() != self._owner

    def write(self, entry_type: str, /, **fields: Any) -> None:
        if not self.is_forked:
            os.write(self._file, json.dumps({"type": entry_type, **fields}).encode() + b"\n")
            self.last_written = time.monotonic()

    def report(self, kind: str, rule: str, message: str, places: list[Place] | None = None) -> None:
        """A finding at `places`, as `callers` gives them, or else at the running line. Repeats add up."""
        finding = Finding.at(callers() if places is None else places, self.backend, kind, rule, message)
        finding = self._first.setdefault(finding.identity(), finding)
        self._counts[finding] += 1
        if self._counts[finding] == 1:
            self.write("finding", **asdict(finding))

    def write_counts(self) -> None:
        for finding, count in list(self._counts.items()):
            if count > 1:
                self.write("finding", **asdict(replace(finding, count=count)))


class Journal:
    """One process's entries, read as they arrive."""

    def __init__(self, path: Path) -> None:
        # The rank that was launched, then any process that it started, as in "0" or "0.SpawnProcess-1".
        self.name = path.stem
        self.rank = int(self.name.partition(".")[0])
        self._path, self._offset = path, 0
        self._entries: dict[str, list[Entry]] = {}

    def read_on(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = file.read().rpartition(b"\n")[0]
        self._offset += len(whole_lines) + bool(whole_lines)
        for entry in map(json.loads, whole_lines.splitlines()):
            self._entries.setdefault(entry.pop("type"), []).append(entry)

    def all(self, entry_type: str) -> list[Entry]:
        return self._entries.get(entry_type, [])

    def last(self, entry_type: str) -> Entry | None:
        return next(reversed(self.all(entry_type)), None)

    def findings(self) -> list[Finding]:
        """Each with its latest count."""
        found = (Finding(**entry) for entry in self.all("finding"))
        return list({replace(finding, count=1): finding for finding in found}.values())
