"""What the planner decided."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from accel.plan.schedule import Schedule
from accel.plan.settings import Settings


@dataclass(frozen=True)
class Choice:
    value: Any
    reason: str


@dataclass(frozen=True)
class Plan:
    # The values in force: no "auto" is left, and `pipeline` and `tensor_parallel` are at least 1.
    settings: Settings
    choices: Mapping[str, Choice]
    schedule: Schedule
    world_size: int = 1
    parameters: int | None = None
    # What the user should know that is no single setting's reason.
    notes: tuple[str, ...] = ()
    # Keys of a DeepSpeed config that go to that engine as they are.
    passed_on: Mapping[str, Any] = field(default_factory=dict)

    @property
    def data_parallel(self) -> int:
        return self.world_size // (self.settings.pipeline * self.settings.tensor_parallel)
