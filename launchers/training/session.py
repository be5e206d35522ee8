"""One rank's share of `accel train`: everything around the loop, the cheap refusals first."""

import json
import logging
import math
import shlex
from contextlib import ExitStack, closing

from tqdm.contrib.logging import logging_redirect_tqdm

from accel.backends import get_accelerator
from accel.backends.reporting import format_bytes
from accel.engines import world
from accel.engines.base import Engine
from accel.engines.prepare import build_engine
from accel.errors import SettingsError
from accel.launchers.compare import read_metrics
from accel.launchers.data.dataset import Dataset
from accel.launchers.data.tokenizer_files import save_tokenizer
from accel.launchers.plots import plot_losses
from accel.launchers.tasks import Task, build_task
from accel.launchers.terminal import say
from accel.launchers.trackers import Trackers
from accel.launchers.training import metrics
from accel.launchers.training.checkpoints import Checkpoints
from accel.launchers.training.folder import RunFolder, write_whole, writing
from accel.launchers.training.loop import finish_step, last_step, train
from accel.launchers.training.monitor import Monitor
from accel.launchers.training.recipe import Recipe
from accel.launchers.training.stopping import StopRequest
from accel.launchers.training.stored import curve_settings, settings_to_store
from accel.launchers.training.together import on_first_rank
from accel.plan.memory import check_fits, out_of_memory_advice
from accel.plan.plan import Plan
from accel.plan.resolve import Request


def run_training(request: Request, new_folder: str) -> None:
    """`new_folder` is used where there is no --out."""
    settings = request.settings
    hw = get_accelerator(settings.backend)
    world.join(hw)
    machine = world.machine(settings.backend)
    recipe = Recipe(request)
    check_fits(recipe.plan(recipe.outline(), machine))
    if not settings.data:
        raise SettingsError("There is nothing to train on. Give --data with files, folders or globs.")
    hw.tune_process()

    with ExitStack() as held:
        folder = RunFolder(world.broadcast_object(settings.out or new_folder))
        on_first_rank(lambda: held.enter_context(folder.claim(settings.resume)))
        data, builder = recipe.read_data()
        plan = recipe.plan(builder, machine)
        check_fits(plan)
        task = build_task(data, builder.config.seq_len, settings.seed)
        identity = {
            "model": builder.config.to_json(),
            "frozen": on_first_rank(builder.frozen_digest),
            "data": data.identity,
            "settings": curve_settings(plan),
        }
        checkpoints = Checkpoints(folder, identity, settings.keep)
        checkpoints.refuse_another_run()
        say(
            "\n".join(
                [f"{plan}\n", f"model: {builder.config}", f"data: {data.summary}", *data.notes, *task.notes]
            )
        )
        if builder.config.soft_prompt and builder.config.origins:
            say(f"The checkpoints leave out the frozen weights, so keep {builder.config.origins[0]}.")
        try:
            before = format_bytes(hw.memory_allocated())
            engine = build_engine(builder, plan)
            say(f"memory: {before} before building the model, {format_bytes(hw.memory_allocated())} after")
            _train_in(folder, request, engine, data, task, checkpoints)
        except Exception as error:
            if not hw.is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise SettingsError(f"{cause}\n{out_of_memory_advice(plan)}") from None


def _train_in(
    folder: RunFolder, request: Request, engine: Engine, data: Dataset, task: Task, checkpoints: Checkpoints
) -> None:
    settings = engine.plan.settings
    progress = checkpoints.resume(engine)
    logged = on_first_rank(_open_folder, folder, request, engine.plan, data, engine.steps)
    if engine.steps >= last_step(settings):
        say(f"The run is already at step {engine.steps}. Raise --steps or --stop-at to go on.")
    stop = StopRequest()
    with (
        stop.listening(),
        # The engine logs each skipped step, which must not tear the progress bar.
        logging_redirect_tqdm([logging.getLogger("accel")]),
        Trackers(settings, folder.path, first_step=engine.steps + 1) as trackers,
        closing(Monitor(engine, folder.metrics, trackers)) as monitor,
    ):
        if progress.row and not logged:
            row = {name: math.nan if value is None else value for name, value in progress.row.items()}
            finish_step(engine, task, row, monitor)
        train(engine, task, progress.position, monitor, checkpoints, stop)
        monitor.close()
        on_first_rank(_plot, folder)
    say("time: " + ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in monitor.seconds().items()))
    say(f"Step {engine.steps} is saved in {folder.checkpoint(engine.steps)}.")
    if engine.steps < (settings.steps or 0):
        say(f"To continue: accel train --resume --out {shlex.quote(str(folder.path))}")


def _open_folder(folder: RunFolder, request: Request, plan: Plan, data: Dataset, step: int) -> bool:
    """Describe the run, and go back to `step`. Return whether that step has its line of metrics."""
    folder.remove_leftovers()  # First, since they may be what fills the disk.
    folder.describe(settings_to_store(request, plan))
    write_whole(folder.path / "plan.json", json.dumps(plan.to_json(), indent=2) + "\n")
    with writing(folder.path):
        save_tokenizer(data.tokenizer, folder.path)
    return metrics.rewind(folder.metrics, step)


def _plot(folder: RunFolder) -> None:
    with writing(folder.path / "loss.png"):
        plot_losses({folder.path.resolve().name: read_metrics(folder.path)}, folder.path / "loss.png")
