"""Saving a run, choosing which checkpoints stay, and picking the run up again."""

import json
import math
import os
import shlex
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.backends.ranks import current_ranks
from accel.checkpoint import Checkpoint
from accel.engines.base import Engine
from accel.engines.saving.background import BackgroundSaver
from accel.errors import CheckpointError, DamagedCheckpointError
from accel.launchers.data.dataset import differences
from accel.launchers.processes.rank import ATTEMPT_VARIABLE
from accel.launchers.terminal import say, warn
from accel.launchers.training.folder import RunFolder, step_of, write_whole
from accel.launchers.training.health import Health
from accel.launchers.training.metrics import valid_json
from accel.launchers.training.together import on_first_rank
from accel.plan.settings import Settings
from accel.plan.values import flag

# Fields of the model's config that a resumed run may change, since the checkpoint replaces the weights.
_FREE_TO_CHANGE = (
    "origins",
    "seed",
    "dropout",
    "attention_dropout",
    "embedding_dropout",
    "classifier_dropout",
)
# Holds the process id of the launcher that last resumed the run from an earlier checkpoint.
_WENT_BACK = ".went-back"


@dataclass(frozen=True)
class Progress:
    # The number of training samples used so far.
    position: int = 0
    # The step's metrics. A kill may come between its checkpoint and its line in metrics.jsonl.
    row: Mapping[str, Any] | None = None


class Checkpoints:
    """`identity` is what each checkpoint says of its run: "model", "frozen", "data" and "settings"."""

    def __init__(self, folder: RunFolder, identity: Mapping[str, Any], settings: Settings) -> None:
        # Only the first rank updates it.
        self.health = Health()
        self._folder = folder
        self._identity = json.loads(json.dumps(identity))
        self._keep = settings.keep
        self._interval = math.inf if settings.save_every else 60 * settings.save_minutes or math.inf
        self._saved_at = time.monotonic()
        self._saver, self._remover = BackgroundSaver(), ThreadPoolExecutor(1)
        self._latest = 0  # The step saved last, which may not be on the disk yet.
        self._found: list[Path] = on_first_rank(folder.checkpoints)

    def refuse_another_run(self) -> None:
        """Refuse to resume with another model or other data. It reads only the manifests."""
        for path in self._found:
            try:
                saved = Checkpoint(path).extra
            except DamagedCheckpointError:
                continue
            if not self._identity.keys() <= saved.keys():
                raise CheckpointError(f"{path} was not written by `accel train`. Choose another --out.")
            changes = differences(saved["data"], self._identity["data"])
            changes += _model_differences(saved["model"], self._identity["model"])
            if not changes and saved["frozen"] != self._identity["frozen"]:
                origin = next(iter(saved["model"]["origins"]), "the seed")
                changes.append(f"the frozen weights are not those that it had from {origin}")
            if changes:
                raise CheckpointError(
                    f"{self._folder.path} holds another run: {'; '.join(changes)}. "
                    "Resume with its own settings, or start a new --out, with --from to keep the weights."
                )
            return

    def resume(self, engine: Engine, chosen: int | None) -> Progress:
        """Load the checkpoint of the `chosen` step, or else the newest intact one, if there is any."""
        chosen = None if on_first_rank(self._has_gone_back) else chosen
        for skipped, path in enumerate([self._folder.checkpoint(chosen)] if chosen else self._found):
            try:
                saved = engine.load(path)
            except DamagedCheckpointError as error:
                if chosen:
                    raise
                warn(f"Skipping a damaged checkpoint. {error}")
                continue
            for damaged in self._found[:skipped]:
                warn(f"Moved {damaged.name} to {on_first_rank(self._folder.set_aside, damaged)}.")
            if chosen:
                on_first_rank(self._go_back, chosen)
            self._saved_at = time.monotonic()
            say(f"Resumed from step {engine.steps} ({path}).")
            for name, now in self._identity["settings"].items():
                if (before := saved["settings"].get(name, now)) != now:
                    warn(f"{flag(name)} was {before} and is now {now}, so the curve changes from here.")
            return Progress(saved["position"], saved["metrics"])
        if self._found:
            raise CheckpointError(
                f"Every checkpoint in {self._folder.checkpoint_root} is damaged. Restore one from a backup, "
                "or remove them to start again from step 0."
            )
        if earlier := on_first_rank(self._folder.copy_metrics):
            warn(
                f"{self._folder.path} has no checkpoint, so it starts again from step 0. See --save-every. "
                f"Its metrics so far are in {earlier.name}."
            )
        return Progress()

    def save(self, engine: Engine, progress: Progress) -> None:
        """Returns once the state is in host memory. `wait` returns once it is on the disk."""
        extra = {**self._identity, "position": progress.position, "metrics": valid_json(progress.row or {})}
        path, with_frozen = self._folder.checkpoint(engine.steps), self._identity["frozen"] is None
        self.wait()
        self.tidy()
        self._saver.save(lambda: engine.save(path, extra=extra, frozen=with_frozen))
        self._latest, self._saved_at = engine.steps, time.monotonic()

    def wait(self) -> None:
        self._saver.wait()

    def close(self) -> None:
        self.wait()
        self.tidy()
        self._remover.shutdown()

    def has_failed(self) -> bool:
        return self._saver.error is not None

    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def is_best(self, validation_loss: float | None) -> bool:
        """Whether this loss is lower than that of every checkpoint. All ranks must call it."""
        lowest = on_first_rank(lambda: self.health.validation_loss(self.best()))
        return validation_loss is not None and validation_loss < lowest

    def best(self) -> int | None:
        return self.health.best([*self._steps(), self._latest])

    def tidy(self) -> None:
        """Remove all but the newest --keep, the best, and the last that is known to be sound."""
        # A checkpoint that is being written may be listed before it is durable, so old ones must stay.
        if current_ranks().rank or self._saver.is_writing() or self.has_failed():
            return
        if len(steps := self._steps()) > self._keep:
            for step in set(steps[self._keep :]) - {self.health.best(steps), self._last_sound(steps)}:
                if hidden := self._folder.retire(self._folder.checkpoint(step)):
                    self._remover.submit(shutil.rmtree, hidden, ignore_errors=True)

    def way_back(self) -> str:
        """A sentence on how to resume from before a divergence, or "". All ranks must call it."""
        self.wait()
        step = on_first_rank(lambda: self._last_sound(self._steps()))
        if step is None:
            return ""
        path = shlex.quote(str(self._folder.checkpoint(step)))
        return f" To go back to the last sound checkpoint, add that to: accel train --resume --from {path}"

    def _steps(self) -> list[int]:
        return [*map(step_of, self._folder.checkpoints())]

    def _last_sound(self, steps: list[int]) -> int | None:
        return next((step for step in steps if step <= self.health.sound), None)

    def _go_back(self, step: int) -> None:
        if moved := self._folder.abandon_after(step):
            say(f"The later checkpoints and metrics are now in {moved}. Remove it once they are of no use.")
        write_whole(self._folder.path / _WENT_BACK, str(os.getppid()))

    def _has_gone_back(self) -> bool:
        """An automatic restart repeats `--resume --from`, and must not go back a second time."""
        note = self._folder.path / _WENT_BACK
        is_restart = os.environ.get(ATTEMPT_VARIABLE, "0") != "0"
        return is_restart and note.exists() and note.read_text() == str(os.getppid())


def _model_differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # A soft prompt or LoRA saves no frozen weights, and the seed makes any that are not stored.
    free = {*_FREE_TO_CHANGE} - ({"seed"} if now.get("soft_prompt") or now["lora"] else set())
    saved, now = _flattened(saved), _flattened(now)
    return [
        f"the model's {name} was {saved[name]} and is now {value}"
        for name, value in now.items()
        if name not in free and saved.get(name, value) != value
    ]


def _flattened(model: Mapping[str, Any]) -> dict[str, Any]:
    """One of Transformers' classes keeps its config.json under "saved". Each key of that is compared."""
    theirs = {f"{key} in config.json": value for key, value in model.get("saved", {}).items()}
    theirs.pop("transformers_version in config.json", None)
    return {name: value for name, value in model.items() if name != "saved"} | theirs
