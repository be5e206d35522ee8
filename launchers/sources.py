"""What --from names: a run folder, one of its checkpoints, or a Hugging Face folder or name."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from accel.checkpoint import Checkpoint
from accel.errors import CheckpointError, DamagedCheckpointError, SettingsError
from accel.launchers.locks import mark_in_use
from accel.launchers.terminal import warn
from accel.launchers.training import metrics
from accel.launchers.training.folder import MANIFEST, RunFolder, run_of, step_of
from accel.launchers.training.health import Health
from accel.models.builder import AnyBuilder, builder_from_checkpoint, config_from_json, open_pretrained
from accel.models.huggingface.files import ADAPTER_CONFIG


@dataclass(frozen=True)
class SavedModel:
    builder: AnyBuilder
    # The folder that holds its tokenizer. None for a Hugging Face model, or a checkpoint away from its run.
    run: Path | None
    # The --task that it was trained on. None for a Hugging Face model.
    task: str | None = None


def open_model(name: str, which: str | None = None, model: str | None = None) -> SavedModel:
    """`which` picks among a run's checkpoints: "newest", "best" or a step. `model` is that of --model."""
    name = os.path.expanduser(name)
    run = RunFolder(name)
    if run.is_run():
        run.stored_settings()  # Refuses another format.
        return _from_checkpoint(_first_intact(run, which or "newest"), run.path)
    if which:
        raise SettingsError(
            f"--checkpoint picks from a run folder, and {name} is not one. Drop --checkpoint."
        )
    parent = run_of(name)
    if parent or os.path.isfile(Path(name, MANIFEST)):
        return _from_checkpoint(_open_and_hold(Path(name)), parent.path if parent else None)
    if os.path.isfile(Path(name, ADAPTER_CONFIG)) and not os.path.isfile(Path(name, "config.json")):
        raise SettingsError(f"{name} is a peft adapter. Give its run folder, or its `accel export --merge`.")
    return SavedModel(open_pretrained(name, model), None)


def _first_intact(run: RunFolder, which: str) -> Checkpoint:
    tried: set[Path] = set()
    # A live run may replace a checkpoint between the listing and the opening, so list them afresh.
    while path := _pick(run, [path for path in run.checkpoints() if path not in tried], which):
        tried.add(path)
        try:
            return _open_and_hold(path)
        except CheckpointError as error:
            if not path.exists():
                continue
            if not isinstance(error, DamagedCheckpointError) or which.isdecimal():
                raise
            warn(f"Skipping a damaged checkpoint. {error}")
    raise CheckpointError(
        f"{run.path} holds no intact checkpoint. Let the run reach one, or train with --save-every N."
    )


def _pick(run: RunFolder, paths: list[Path], which: str) -> Path | None:
    if not paths or which == "newest":
        return next(iter(paths), None)
    steps = {str(step_of(path)): step_of(path) for path in reversed(paths)}
    if which == "best":
        step = Health(metrics.read(run.metrics).values()).best(steps.values())
        if step is None:
            raise SettingsError(
                f"No checkpoint of {run.path} has a validation loss. Drop --checkpoint, or train with a "
                "validation part."
            )
    elif (step := steps.get(which.lstrip("0"))) is None:
        raise SettingsError(f"--checkpoint cannot be {which[:40]!r}. Use newest, best, {', '.join(steps)}.")
    return run.checkpoint(step)


def _open_and_hold(path: Path) -> Checkpoint:
    """Verify a checkpoint, and keep its run from removing it for as long as the result lives."""
    checkpoint = Checkpoint(path)
    with suppress(OSError):  # If the checkpoint is gone, `verify` reports that.
        mark = (path / MANIFEST).open("rb")
        weakref.finalize(checkpoint, mark.close)
        mark_in_use(mark)
    checkpoint.verify()
    return checkpoint


def _from_checkpoint(checkpoint: Checkpoint, run: Path | None) -> SavedModel:
    if not isinstance(checkpoint.extra, dict) or not isinstance(checkpoint.extra.get("model"), dict):
        raise CheckpointError(
            f"{checkpoint.path} was not written by `accel train`, so it does not say which model it holds. "
            "Load it with engine.load in the script that saved it."
        )
    config = config_from_json(checkpoint.extra["model"])
    builder = builder_from_checkpoint(config, checkpoint)
    if (trained_on := checkpoint.extra.get("frozen")) and trained_on != builder.frozen_digest():
        raise CheckpointError(
            f"The weights in {' or '.join(config.origins)} have changed since the prompt or adapter in "
            f"{checkpoint.path} was trained on them. Put the earlier ones back, or train it again."
        )
    return SavedModel(builder, run, checkpoint.extra.get("data", {}).get("task"))
