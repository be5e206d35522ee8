"""Learning rates. A group's "lr" is the script's: schedulers write it, and accel's schedule scales it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch.optim import Optimizer

from accel.engines.optimizers.binding import groups_of
from accel.errors import SettingsError
from accel.plan.schedule import Schedule


class Scheduler(Protocol):
    """Any of torch's or Transformers' learning-rate schedulers."""

    def step(self, *args: Any, **kwargs: Any) -> object: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


_OneScheduler = Scheduler | Callable[[Optimizer], Scheduler]
# What `prepare` takes.
Schedulers = _OneScheduler | Sequence[_OneScheduler] | None


def schedulers_in(given: Schedulers) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def is_factory(scheduler: object) -> bool:
    return callable(scheduler) and (inspect.isclass(scheduler) or not hasattr(scheduler, "step"))


def check_scheduler(scheduler: object, optimizers: list[Optimizer]) -> None:
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise SettingsError(
            f"scheduler takes a torch scheduler, a function that makes one from the optimizer, or a list of "
            f"them, not a {type(scheduler).__name__}. For a schedule by name, pass schedule=."
        )
    if hasattr(scheduler, "optimizer") and scheduler.optimizer not in optimizers:
        raise SettingsError(
            f"The {type(scheduler).__name__} belongs to another optimizer than the one that trains. Pass "
            "that one as optimizer=, or pass scheduler=lambda optimizer: ... to have it made for accel's."
        )


def steps_by_itself(scheduler: Scheduler) -> bool:
    """False for one whose step needs a value from the script, as `ReduceLROnPlateau`'s does."""
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return False
    return True


class Rates:
    def __init__(self, optimizers: list[Optimizer], schedule: Schedule, scheduler: Schedulers) -> None:
        self._optimizers, self._schedule = optimizers, schedule
        self.schedulers: list[Any] = []
        for one in schedulers_in(scheduler):
            self.schedulers += map(one, optimizers) if is_factory(one) else [one]
        for one in self.schedulers:
            check_scheduler(one, optimizers)
        self._stepped = [one for one in self.schedulers if steps_by_itself(one)]
        self._counts: list[int | None] = []

    def first(self, update: int) -> float:
        """The first group's learning rate in this update."""
        return self._schedule.group_learning_rate(
            float(self._optimizers[0].param_groups[0].get("lr") or 0), update
        )

    @contextmanager
    def scheduled(self, update: int) -> Iterator[None]:
        groups = [] if self._schedule.is_flat else groups_of(self._optimizers)
        peaks = [(group, group["lr"]) for group in groups if group.get("lr") is not None]
        try:
            for group, peak in peaks:
                group["lr"] = self._schedule.group_learning_rate(float(peak), update)
            yield
        finally:
            for group, peak in peaks:
                group["lr"] = peak

    def check_not_stepped_twice(self) -> None:
        for scheduler, count in zip(self._stepped, self._counts, strict=False):
            if count is not None and scheduler.last_epoch == count + 1:
                raise SettingsError(
                    f"The {type(scheduler).__name__} was stepped by the script, and the engine steps it too, "
                    "once for each update. Remove scheduler.step(). Or, to step it yourself, leave it out of "
                    "accel.prepare and save it with accel.save."
                )

    def advance(self) -> None:
        for scheduler in self._stepped:
            scheduler.step()
        self._counts = [getattr(scheduler, "last_epoch", None) for scheduler in self._stepped]

    def state(self) -> list[dict[str, Any]]:
        # A function in a scheduler's state is code, which the script gives it again.
        return [
            {name: value for name, value in scheduler.state_dict().items() if not callable(value)}
            for scheduler in self.schedulers
        ]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for scheduler, state in zip(self.schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        self._counts = []
