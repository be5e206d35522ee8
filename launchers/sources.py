"""What --from names: a run folder, one of its checkpoints, or a Hugging Face folder or name."""

import os
from dataclasses import dataclass
from pathlib import Path

from accel.checkpoint import Checkpoint
from accel.errors import CheckpointError, DamagedCheckpointError
from accel.launchers.terminal import warn
from accel.launchers.training.folder import RunFolder
from accel.models.builder import ModelBuilder, builder_from_checkpoint, pretrained_builder
from accel.models.config import ModelConfig


@dataclass(frozen=True)
class Source:
    builder: ModelBuilder
    # The folder that holds its tokenizer. None for a Hugging Face model, or a checkpoint away from its run.
    run: Path | None


def open_source(name: str) -> Source:
    name = os.path.expanduser(name)
    run = RunFolder(name)
    if run.is_run():
        run.stored_settings()  # Refuses another format.
        return Source(_builder(_newest_intact(run)), run.path)
    parent = RunFolder(Path(os.path.abspath(name)).parent.parent)
    in_run = parent.is_run() and Path(os.path.abspath(name)).parent == parent.checkpoint_root
    if in_run or os.path.isfile(Path(name, "manifest.json")):
        checkpoint = Checkpoint(name)
        checkpoint.verify()
        return Source(_builder(checkpoint), parent.path if in_run else None)
    return Source(pretrained_builder(name), None)


def _newest_intact(run: RunFolder) -> Checkpoint:
    for path in run.checkpoints():
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify()
            return checkpoint
        except DamagedCheckpointError as error:
            warn(f"Skipping a damaged checkpoint. {error}")
    raise CheckpointError(
        f"{run.path} holds no intact checkpoint. Let the run reach one, or train with --save-every N."
    )


def _builder(checkpoint: Checkpoint) -> ModelBuilder:
    if not isinstance(checkpoint.extra, dict) or not isinstance(checkpoint.extra.get("model"), dict):
        raise CheckpointError(
            f"{checkpoint.path} was not written by `accel train`, so it does not say which model it holds. "
            "Load it with engine.load in the script that saved it."
        )
    config = ModelConfig.from_json(checkpoint.extra["model"])
    builder = builder_from_checkpoint(config, checkpoint)
    if (trained_on := checkpoint.extra.get("frozen")) and trained_on != builder.frozen_digest():
        raise CheckpointError(
            f"The weights in {' or '.join(config.origins)} have changed since the soft prompt in "
            f"{checkpoint.path} was trained on them. Put the earlier ones back, or train the prompt again."
        )
    return builder
