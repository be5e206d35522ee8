"""Saving a run and picking it up again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.checkpoint import Checkpoint
from accel.engines.base import Engine
from accel.errors import CheckpointError, DamagedCheckpointError
from accel.launchers.data.dataset import differences
from accel.launchers.flags import flag_of
from accel.launchers.terminal import say, warn
from accel.launchers.training.folder import RunFolder
from accel.launchers.training.together import on_first_rank

# Once training has begun, these no longer define the weights.
_FREE_TO_CHANGE = (
    "origins",
    "seed",
    "dropout",
    "attention_dropout",
    "embedding_dropout",
    "classifier_dropout",
)


@dataclass(frozen=True)
class Progress:
    # Rows of training data used so far.
    position: int = 0
    # The step's metrics. A kill may come between its checkpoint and its line in metrics.jsonl.
    row: Mapping[str, Any] | None = None


class Checkpoints:
    """`identity` is what each checkpoint says of its run: "model", "frozen", "data" and "settings"."""

    def __init__(self, folder: RunFolder, identity: Mapping[str, Any], keep: int) -> None:
        self._folder = folder
        self._identity = json.loads(json.dumps(identity))
        self._keep = keep
        self._found: list[Path] = on_first_rank(folder.checkpoints)

    def refuse_another_run(self) -> None:
        """From the manifests alone, so it costs nothing."""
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
                changes.append(f"the frozen weights are not those that its soft prompt had from {origin}")
            if changes:
                raise CheckpointError(
                    f"{self._folder.path} holds another run: {'; '.join(changes)}. "
                    "Resume with its own settings, or start a new --out, with --from to keep the weights."
                )
            return

    def resume(self, engine: Engine) -> Progress:
        """Load the newest intact checkpoint, if there is any."""
        for skipped, path in enumerate(self._found):
            try:
                saved = engine.load(path)
            except DamagedCheckpointError as error:
                warn(f"Skipping a damaged checkpoint. {error}")
                continue
            for damaged in self._found[:skipped]:
                warn(f"Moved {damaged.name} to {on_first_rank(self._folder.set_aside, damaged)}.")
            # A kill may have come between the last save and the removal of the oldest.
            on_first_rank(self._folder.keep_newest, self._keep)
            say(f"Resumed from step {engine.steps} ({path}).")
            for name, now in self._identity["settings"].items():
                if (before := saved["settings"].get(name, now)) != now:
                    warn(f"{flag_of(name)} was {before} and is now {now}, so the curve changes from here.")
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
        extra = {**self._identity, "position": progress.position, "metrics": progress.row}
        frozen = not self._identity["model"]["soft_prompt"]
        engine.save(self._folder.checkpoint(engine.steps), extra=extra, frozen=frozen)
        on_first_rank(self._folder.keep_newest, self._keep)


def _model_differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # A soft prompt's checkpoint leaves out the frozen weights, and the seed makes any that are not stored.
    free = {*_FREE_TO_CHANGE} - ({"seed"} if now["soft_prompt"] else set())
    return [
        f"the model's {name} was {saved[name]} and is now {value}"
        for name, value in now.items()
        if name not in free and saved.get(name, value) != value
    ]
