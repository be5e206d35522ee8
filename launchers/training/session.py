"""One rank of `accel train`: everything around the loop. The checks that cost least come first."""

import json
import logging
import math
import os
import shlex
import shutil
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from accel.backends import get_accelerator
from accel.backends.reporting import format_bytes
from accel.engines.base import Engine
from accel.engines.prepare import build_engine
from accel.errors import SettingsError
from accel.launchers.compare import read_metrics
from accel.launchers.data.dataset import Dataset
from accel.launchers.data.tokenizer_files import save_tokenizer
from accel.launchers.plots import plot_losses
from accel.launchers.processes.heartbeat import Heartbeat
from accel.launchers.tasks import Task, build_task
from accel.launchers.terminal import say
from accel.launchers.trackers import Trackers
from accel.launchers.training import metrics
from accel.launchers.training.checkpoints import Checkpoints, Progress
from accel.launchers.training.folder import RunFolder, pin, run_of, write_whole, writing
from accel.launchers.training.health import Health
from accel.launchers.training.loop import Loop, last_step
from accel.launchers.training.monitor import Monitor
from accel.launchers.training.recipe import Recipe
from accel.launchers.training.stopping import StopRequest
from accel.launchers.training.stored import curve_settings, settings_to_store
from accel.launchers.training.together import on_first_rank
from accel.models.auto.calling import NextTokenLoss
from accel.models.auto.config import TransformersConfig
from accel.models.config import ModelConfig
from accel.models.huggingface.files import GENERATION
from accel.parallel import world
from accel.plan.memory import check_fits, out_of_memory_advice
from accel.plan.resolve import Request


def run_training(request: Request, new_folder: str, back_to: int | None, heart: Heartbeat) -> None:
    """`new_folder` is used where there is no --out. `back_to` is a chosen step to resume from."""
    settings = request.settings
    hw = get_accelerator(settings.backend)
    world.join(hw)
    machine = world.machine(settings.backend)
    recipe = Recipe(request)
    check_fits(recipe.plan(recipe.outline(), machine))
    if not settings.data:
        raise SettingsError("There is nothing to train on. Give --data with files, folders or globs.")
    if settings.compile and hw.capabilities.host_memory and not _has_compiler():
        raise SettingsError(
            f"--compile needs a C++ compiler, and there is no {os.environ.get('CXX', 'g++')}. "
            "Install one, name it in CXX, or drop --compile."
        )
    hw.tune_process()

    with ExitStack() as held:
        folder = RunFolder(world.broadcast_object(settings.out or new_folder))
        on_first_rank(lambda: held.enter_context(folder.claim(settings.resume)))
        data, builder = recipe.read_data()
        plan = recipe.plan(builder, machine)
        check_fits(plan)
        assert builder.config.seq_len
        task = build_task(
            data,
            builder.config.seq_len,
            settings.seed,
            separate_documents=settings.separate_documents,
            loss_fn=NextTokenLoss(builder.config) if isinstance(builder.config, TransformersConfig) else None,
        )
        identity = {
            "model": builder.config.to_json(),
            "frozen": on_first_rank(builder.frozen_digest),
            "data": data.identity,
            "settings": curve_settings(plan),
        }
        checkpoints = Checkpoints(folder, identity, settings)
        checkpoints.refuse_another_run()
        say(
            "\n".join(
                [f"{plan}\n", f"model: {builder.config}", f"data: {data.summary}", *data.notes, *task.notes]
            )
        )
        if recipe.family_note:
            say(recipe.family_note)
        if builder.config.is_partly_frozen and builder.config.origins:
            say(f"The checkpoints leave out the frozen weights, so keep {builder.config.origins[0]}.")
        try:
            before = format_bytes(hw.memory_allocated())
            engine = build_engine(builder, plan)
            say(f"memory: {before} before building the model, {format_bytes(hw.memory_allocated())} after")
            progress = checkpoints.resume(engine, back_to)
            logged = on_first_rank(_open_folder, folder, recipe, engine, data, checkpoints, builder.config)
            _train_in(
                folder, engine, task, checkpoints, replace(progress, row=None) if logged else progress, heart
            )
        except Exception as error:
            with suppress(Exception):  # A failed save must not hide the error that ended the run.
                checkpoints.wait()
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if type(error).__name__ in ("InductorError", "BackendCompilerFailed"):
                raise SettingsError(f"torch.compile failed: {cause}. Mend that, or drop --compile.") from None
            if not hw.is_out_of_memory(error):
                raise
            raise SettingsError(f"{cause}\n{out_of_memory_advice(plan)}") from None


def _train_in(
    folder: RunFolder,
    engine: Engine,
    task: Task,
    checkpoints: Checkpoints,
    progress: Progress,
    heart: Heartbeat,
) -> None:
    """`progress.row` holds the resumed step's metrics if metrics.jsonl does not have them yet."""
    settings = engine.plan.settings
    if engine.steps >= last_step(settings):
        say(f"The run is already at step {engine.steps}. Raise --steps or --stop-at to go on.")
    stop = StopRequest()
    with (
        stop.listening(),
        # The engine logs each skipped step, which must not tear the progress bar.
        logging_redirect_tqdm([logging.getLogger("accel")]),
        Trackers(settings, folder.path, first_step=engine.steps + 1) as trackers,
        closing(Monitor(engine, folder.metrics, trackers, checkpoints.health, heart)) as monitor,
    ):
        loop = Loop(engine, task, monitor, checkpoints, stop, progress.position)
        row = {name: math.nan if value is None else value for name, value in (progress.row or {}).items()}
        world.barrier()  # A tracker may have taken long to start on one rank.
        with heart.timed():
            if not (row and loop.finish_step(row)):
                loop.train()
        with monitor.timing("save"):
            checkpoints.close()
        monitor.close()
        on_first_rank(_plot, folder)
    say("time: " + ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in monitor.seconds().items()))
    say(f"Step {engine.steps} is saved in {folder.checkpoint(engine.steps)}.")
    if (best := checkpoints.best()) not in (None, engine.steps):
        loss = checkpoints.health.validation_loss(best)
        say(f"Step {best} has the best validation loss, {loss:.4f}. See --checkpoint best.")
    if engine.steps < (settings.steps or 0):
        say(f"To continue: accel train --resume --out {shlex.quote(str(folder.path))}")


def _open_folder(
    folder: RunFolder,
    recipe: Recipe,
    engine: Engine,
    data: Dataset,
    checkpoints: Checkpoints,
    model: ModelConfig | TransformersConfig,
) -> bool:
    """Write the run's files, and drop metrics past the engine's step. Returns whether that step has any."""
    folder.remove_leftovers()  # First, since they may be what fills the disk.
    stored = settings_to_store(recipe.request, engine.plan)
    # If the frozen weights are in another run's checkpoint, that run must not remove it as it trains on.
    for origin in model.origins if model.is_partly_frozen else ():
        if base := run_of(origin):
            pin(origin, folder)
            if "from_" in stored and os.path.realpath(stored["from_"]) == os.path.realpath(base.path):
                stored["from_"] = origin
    folder.describe(stored)
    write_whole(folder.path / "plan.json", json.dumps(engine.plan.to_json(), indent=2) + "\n")
    with writing(folder.path):
        save_tokenizer(data.tokenizer, folder.path)
    if not engine.steps:
        _keep_generation_settings(folder, recipe.generation_settings(data))
    rows = metrics.rewind(folder.metrics, engine.steps)
    checkpoints.health = Health(rows.values())
    return engine.steps in rows


def _keep_generation_settings(folder: RunFolder, settings: dict[str, Any]) -> None:
    """`accel export` copies this file. An earlier, failed start may have left that of another model."""
    with writing(folder.path):
        (folder.path / GENERATION).unlink(missing_ok=True)
    if settings:
        write_whole(folder.path / GENERATION, json.dumps(settings, indent=2) + "\n")


def _has_compiler() -> bool:
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))


def _plot(folder: RunFolder) -> None:
    with writing(folder.path / "loss.png"):
        plot_losses({folder.path.resolve().name: read_metrics(folder.path)}, folder.path / "loss.png")
