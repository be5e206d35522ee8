"""The settings that a run remembers, so that `--resume --out DIR` needs nothing else."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.errors import SettingsError
from accel.launchers.data.sources import anchored
from accel.launchers.flags import TRAIN_DEFAULTS
from accel.launchers.processes.rank import ATTEMPT_VARIABLE
from accel.launchers.training.folder import RunFolder, run_of, step_of
from accel.plan.jsonfile import read_json
from accel.plan.plan import Plan
from accel.plan.resolve import Precedence, Request, resolve
from accel.plan.values import FIELDS

_BYTES = {"kind": "bytes", "name": "bytes"}
_FILES = ("config", "deepspeed_config")
# These settings belong to one machine or one start, so a resumed run plans them again.
_NOT_STORED = {
    *(name for name, field in FIELDS.items() if field.metadata["group"] == "parallel"),
    *("backend", "tf32", "compile", "checkpoint_activations", "offload_activations", "tile_linear"),
    *("micro_batch", "accumulation", "optimizer_kernel", "out", "resume", "stop_at", "max_restarts", *_FILES),
    *("hang_timeout", "fuse", "kernels"),
}
_NOT_STORED_DEEPSPEED_KEYS = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("zero_optimization", "pipeline", "tensor_parallel", "communication_data_type"),
}


def resolve_run(given: Mapping[str, Any]) -> Request:
    """`resolve`, with a resumed run's stored settings under whatever is given now."""
    if checkpoint := chosen_checkpoint(given):
        given = {"out": str(checkpoint.parents[1]), **given}
        given.pop("from_", None)
    request = resolve(given, TRAIN_DEFAULTS)
    if not request.settings.resume:
        return request
    if request.settings.out is None:
        raise SettingsError(
            "--resume continues the run in --out, and there is no --out. Give the run's folder."
        )
    folder = RunFolder(request.settings.out)
    if not folder.is_run() or not folder.has_progress():
        return request
    stored = {
        name: value for name, value in _stored_with_old_defaults(folder).items() if not request.asked(name)
    }
    return resolve({**stored, **given}, TRAIN_DEFAULTS)


def chosen_checkpoint(given: Mapping[str, Any]) -> Path | None:
    """The run's own checkpoint that `--resume --from` names. Any other --from is where the run began."""
    settings = resolve(given).settings  # A config file may give any of the three.
    if not (settings.resume and settings.from_ and (run := run_of(settings.from_))):
        return None
    if settings.out and os.path.realpath(RunFolder(settings.out).path) != os.path.realpath(run.path):
        return None
    path = Path(os.path.abspath(os.path.expanduser(settings.from_)))
    # By the time of a restart, the run may have gone past it and removed it.
    if path not in run.checkpoints() and os.environ.get(ATTEMPT_VARIABLE, "0") == "0":
        kept = ", ".join(str(step_of(kept)) for kept in reversed(run.checkpoints())) or "none"
        raise SettingsError(
            f"{settings.from_} is not a checkpoint that the run keeps. The steps in {run.checkpoint_root} "
            f"are: {kept}."
        )
    return path


def _stored_with_old_defaults(folder: RunFolder) -> dict[str, Any]:
    """Release 0.1.0 joined all data files and read token ids as bytes, so its runs go on doing that."""
    stored = folder.stored_settings()
    if "file_splits" in stored:
        return stored
    with suppress(SettingsError):
        if "from_" not in stored and read_json(folder.path / "tokenizer_config.json").get("accel") == _BYTES:
            stored.setdefault("tokenizer", "bytes")
    return {**stored, "file_splits": False}


def settings_to_store(request: Request, plan: Plan) -> dict[str, Any]:
    settings = request.settings
    stored = {
        name: getattr(settings, name)
        for name in FIELDS
        if name not in _NOT_STORED and request.precedence(name) in (Precedence.CONFIG, Precedence.GIVEN)
    }
    # The batch may have come from the micro-batch and the number of ranks, which are not stored.
    stored |= {"batch": plan.settings.batch, "steps": plan.settings.steps}
    stored["file_splits"] = settings.file_splits
    for name in ("data", "valid_data", "test_data"):
        if patterns := getattr(settings, name):
            stored[name] = [*map(anchored, patterns)]
    for name in ("from_", "tokenizer", "chat_template"):
        if name in stored and stored[name] not in ("bytes", "chars") and os.path.exists(stored[name]):
            stored[name] = os.path.abspath(stored[name])
    if source := settings.deepspeed_config:
        content = read_json(source) if isinstance(source, str) else source
        stored["deepspeed_config"] = {
            key: value for key, value in content.items() if key not in _NOT_STORED_DEEPSPEED_KEYS
        }
    return stored


def curve_settings(plan: Plan) -> dict[str, Any]:
    """The settings that a resumed run may change, with a warning that its loss curve changes too."""
    names = [name for name, field in FIELDS.items() if field.metadata["group"] in ("training", "optimizer")]
    values = {
        name: getattr(plan.settings, name) for name in (*names, "precision", "dropout", "separate_documents")
    }
    if plan.settings.schedule == "constant":
        del values["steps"]
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if name not in _NOT_STORED
    }
