"""Metrics sent to TensorBoard and wandb. A tracker that fails is dropped with one line; training goes on."""

import json
import os
import re
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from accel.backends.ranks import Ranks, current_ranks
from accel.errors import AccelError
from accel.launchers.terminal import printable
from accel.plan.settings import Settings


class _TensorBoard:
    @staticmethod
    def runs_on(settings: Settings, ranks: Ranks) -> bool:
        return ranks.rank == 0

    def __init__(self, settings: Settings, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        job = re.sub(r"[^\w.=+-]+", "_", _job_name(settings, folder)).strip(".")[:60] or "run"
        # purge_step hides what an earlier attempt logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder / "tensorboard" / job), purge_step=first_step, flush_secs=10)
        lines = json.dumps(_as_config(settings), indent=1).splitlines()
        self.writer.add_text("settings", "\n".join("    " + line for line in lines), first_step)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()


class _Wandb:
    @staticmethod
    def runs_on(settings: Settings, ranks: Ranks) -> bool:
        return ranks.rank == 0 or bool(settings.wandb_group)

    def __init__(self, settings: Settings, folder: Path, first_step: int) -> None:
        # Asking for a tracker is not consent to its vendor's crash reports.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        ranks = current_ranks()
        online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if online and not wandb.run and not wandb.login(prompt=False, verify=False):
            raise AccelError("you are not logged in. Run `wandb login`, or set WANDB_MODE=offline")
        id_file = folder / "wandb" / f"id-of-rank-{ranks.rank}"
        if first_step == 1 or not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(uuid.uuid4().hex[:12])
        self.run = wandb.init(
            project=settings.wandb_project,
            entity=settings.wandb_team,
            group=settings.wandb_group,
            name=f"{socket.gethostname()}-{ranks.rank}"
            if settings.wandb_group
            else _job_name(settings, folder),
            config=_as_config(settings),
            dir=str(folder),
            id=id_file.read_text(),
            resume="allow" if online else None,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                silent=ranks.rank != 0,
                quiet=True,
                init_timeout=30,
                finish_timeout=120,
                x_disable_stats=ranks.local_rank != 0,
            ),
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log(dict(values), step=step)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


_KINDS: dict[str, type[_TensorBoard] | type[_Wandb]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


class Trackers:
    """Made on every rank; each tracker knows which ranks it runs on."""

    def __init__(self, settings: Settings, folder: Path, first_step: int = 1) -> None:
        self._open: dict[str, _TensorBoard | _Wandb] = {}
        ranks = current_ranks()
        for name in dict.fromkeys(settings.tracker):
            if _KINDS[name].runs_on(settings, ranks):
                with self._dropped_on_error(name, "is skipped", say=ranks.local_rank == 0):
                    self._open[name] = _KINDS[name](settings, Path(folder), first_step)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {
            name: value for name, value in values.items() if isinstance(value, int | float) and name != "step"
        }
        for name, tracker in list(self._open.items()):
            with self._dropped_on_error(name, f"stopped at step {step}"):
                tracker.log(step, numbers)

    def close(self, failed: bool = False) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            with self._dropped_on_error(name, "did not close"):
                tracker.close(failed)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(failed=error_type is not None)

    @contextmanager
    def _dropped_on_error(self, name: str, outcome: str, say: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(failed=True)
            if say:
                print(
                    f"accel: warning: {name} {outcome}: {_cause(name, error)}.", file=sys.stderr, flush=True
                )


def _cause(name: str, error: Exception) -> str:
    text = printable(" ".join(str(error).split())).rstrip(".")[:300]
    if isinstance(error, ImportError):
        return f"it cannot be imported ({text}). Run `pip install {name}`"
    return text if isinstance(error, AccelError) else f"{type(error).__name__}: {text}"


def _job_name(settings: Settings, folder: Path) -> str:
    return settings.job_name or folder.resolve().name


def _as_config(settings: Settings) -> dict[str, Any]:
    values = {field.name.rstrip("_"): getattr(settings, field.name) for field in fields(settings)}
    return json.loads(json.dumps(values, default=str))
