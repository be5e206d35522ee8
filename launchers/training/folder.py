"""The run folder: who may write to it, and what it holds. Only a job's first rank changes it."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from accel.errors import CheckpointError, SettingsError
from accel.launchers.locks import claim_if_unused
from accel.plan.jsonfile import read_json

FORMAT = 1
_CHECKPOINT = re.compile(r"step-(\d{8,})")
_LOCK = ".lock"
# A process that is reading a checkpoint marks this file of it as in use.
MANIFEST = "manifest.json"
# This file marks a checkpoint that holds another run's frozen weights, and so must stay.
_NEEDED_BY = "needed-by.txt"
# Left by a file browser, or by a start that was killed before it wrote anything.
_HARMLESS = {_LOCK, ".run.json.tmp", ".DS_Store", "lost+found"}
# The shell opens `> run/train.log` before the command starts.
_LOG = re.compile(r".*\.(log|out|err)|(log|stdout|stderr)(\.txt)?")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        self.description = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint_root = self.path / "checkpoints"

    def is_run(self) -> bool:
        return os.path.isfile(self.description)

    def has_progress(self) -> bool:
        """False for a run that failed before its first step, which another may replace."""
        return bool(self.checkpoints()) or (os.path.isfile(self.metrics) and self.metrics.stat().st_size > 0)

    def stored_settings(self) -> dict[str, Any]:
        stored = read_json(self.description)
        if (
            not isinstance(stored, dict)
            or "format" not in stored
            or not isinstance(stored.get("settings"), dict)
        ):
            raise SettingsError(
                f"{self.description} does not describe a run of accel. Choose another folder."
            )
        if stored["format"] != FORMAT:
            raise SettingsError(
                f"{self.path} has run format {stored['format']!r}, and this accel reads format {FORMAT}. "
                "Upgrade accel."
            )
        return stored["settings"]

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        names = os.listdir(self.checkpoint_root) if os.path.isdir(self.checkpoint_root) else []
        steps = [int(match[1]) for name in names if (match := _CHECKPOINT.fullmatch(name))]
        return [self.checkpoint(step) for step in sorted(steps, reverse=True)]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoint_root / f"step-{step:08d}"

    def refuse_if_taken(self, resume: bool) -> None:
        with writing(self.path):
            if self.path.exists() and not self.path.is_dir():
                raise SettingsError(f"--out {self.path} is a file. Give a folder.")
            names = os.listdir(self.path) if self.path.exists() else []
        others = sorted(name for name in names if name not in _HARMLESS and not _LOG.fullmatch(name))
        if self.is_run():
            self.stored_settings()
            if self.has_progress() and not resume:
                raise SettingsError(
                    f"{self.path} already holds a run. Add --resume to continue it, or choose another --out."
                )
        elif others:
            raise SettingsError(
                f"{self.path} holds files that are not a run ({others[0]}). Choose a new or empty --out."
            )

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Hold the folder against other runs. The system drops the lock however this process ends."""
        if not self.is_run():
            self.refuse_if_taken(resume)
        with writing(self.path):
            was_empty = not self.is_run()
            created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise SettingsError(
                    f"A live run is writing to {self.path}. Wait for it, stop it, or choose another --out."
                ) from None
        try:
            self.refuse_if_taken(resume)
            yield
        except BaseException:
            if was_empty and not self.is_run():
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for folder in created:
                        folder.rmdir()
            raise
        finally:
            lock.release()

    def describe(self, settings: Mapping[str, Any]) -> None:
        write_whole(self.description, json.dumps({"format": FORMAT, "settings": settings}, indent=2) + "\n")

    def remove_leftovers(self) -> None:
        """Remove the partial checkpoints that a killed save or removal left behind."""
        with writing(self.checkpoint_root):
            for entry in list(self.checkpoint_root.glob(".step-*")):
                shutil.rmtree(entry, ignore_errors=True)

    def set_aside(self, damaged: Path) -> Path:
        """Rename a damaged checkpoint, so that a new one can take its name and it can be inspected."""
        target = damaged.with_name(f"damaged-{damaged.name}")
        with writing(target):
            shutil.rmtree(target, ignore_errors=True)
            return damaged.rename(target)

    def copy_metrics(self) -> Path | None:
        """Keep a copy of the metrics of a run that has no checkpoint and so starts again from step 0."""
        if not self.has_progress():
            return None
        copy = self.path / "metrics.earlier.jsonl"
        with writing(copy):
            return shutil.copyfile(self.metrics, copy)

    def abandon_after(self, step: int) -> Path | None:
        """Move the checkpoints after `step`, and a copy of the metrics, to a new folder."""
        later = [path for path in self.checkpoints() if step_of(path) > step]
        if not later:
            return None
        target = next(
            path for n in count(1) if not (path := self.checkpoint_root / f"abandoned-{n}").exists()
        )
        with writing(target):
            target.mkdir()
            if self.metrics.exists():
                shutil.copyfile(self.metrics, target / self.metrics.name)
            for path in later:
                path.rename(target / path.name)
        return target

    def retire(self, old: Path) -> Path | None:
        """Rename a checkpoint before its removal, which a kill may interrupt. None if it is still needed."""
        with writing(old), ExitStack() as held:
            with suppress(OSError):
                if not claim_if_unused(held.enter_context((old / MANIFEST).open("rb+"))):
                    return None
            if (old / _NEEDED_BY).exists():
                return None
            return old.rename(old.with_name(f".{old.name}.removed"))


def pin(checkpoint: str, needed_by: RunFolder) -> None:
    """Stop a checkpoint's own run from removing it."""
    with suppress(OSError):  # It may be read-only, or another user's.
        Path(checkpoint, _NEEDED_BY).write_bytes(os.fsencode(needed_by.path.resolve()) + b"\n")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def run_of(checkpoint: str | Path) -> RunFolder | None:
    """The run that keeps a checkpoint, or has set it aside."""
    for folder in Path(os.path.abspath(os.path.expanduser(checkpoint))).parents[:2]:
        if (run := RunFolder(folder.parent)).is_run() and folder == run.checkpoint_root:
            return run
    return None


def write_whole(path: Path, text: str) -> None:
    """Replace a file atomically: after a crash it is the old one or the new one."""
    partial = path.with_name(f".{path.name}.tmp")
    with writing(path):
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror or error}. Make room, or choose a place you can write to. "
            "Earlier checkpoints are untouched."
        ) from None
