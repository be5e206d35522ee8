"""What the planner decided."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from accel.plan.fit.estimate import Memory
from accel.plan.layout import MeshShape, draw
from accel.plan.machine import Machine
from accel.plan.schedule import Schedule
from accel.plan.settings import Settings
from accel.plan.shape import ModelShape


@dataclass(frozen=True)
class Choice:
    value: Any
    reason: str


@dataclass(frozen=True)
class Plan:
    """`plan.lr`, `plan.mask_format` and the like give a value in force."""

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
    machine: Machine | None = None
    shape: ModelShape | None = None
    memory: Memory | None = None
    # Set when the estimate does not fit: other settings, or the devices that are needed.
    way_to_fit: str | None = None
    # If not, the parameter groups of a user's own optimizer keep their learning rates.
    rate_was_given: bool = False
    # What `accel.prepare` did to the model, the optimizer and the process.
    changes: tuple[str, ...] = ()

    @property
    def data_parallel(self) -> int:
        return self.world_size // (self.settings.pipeline * self.settings.tensor_parallel)

    @property
    def mesh(self) -> MeshShape:
        settings = self.settings
        shards = (settings.shards or self.data_parallel) if settings.engine == "fsdp" else 1
        return MeshShape(settings.pipeline, self.data_parallel // shards, shards, settings.tensor_parallel)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look names up before the fields exist.
        state = self.__dict__
        if name in state.get("choices", ()):
            return state["choices"][name].value
        if name in Settings.__dataclass_fields__ and "settings" in state:
            return getattr(state["settings"], name)
        raise AttributeError(f"A plan has no {name!r}.")

    def to_json(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return {
            "choices": {
                name: {"value": _plain(choice.value), "reason": choice.reason}
                for name, choice in self.choices.items()
            },
            "parameters": self.parameters,
            "world_size": self.world_size,
            "data_parallel": self.data_parallel,
            "memory": self.memory.to_json() if self.memory else None,
            "fits": self.memory.fits if self.memory else None,
            "way_to_fit": self.way_to_fit,
            "notes": list(self.notes),
            "changes": list(self.changes),
            "passed_on": dict(self.passed_on),
        }

    def __str__(self) -> str:
        rows = [
            (name.removeprefix("zero_optimization."), _text(choice.value), choice.reason)
            for name, choice in self.choices.items()
        ]
        if self.shape:
            frozen = self.shape.trainable != self.shape.parameters
            rows.append(
                ("parameters", f"{self.shape.parameters:,}", f"{self.shape.trainable:,} trainable" * frozen)
            )
        name_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        parts = [
            [f"{name:{name_width}}  {value:{value_width}}  {reason}".rstrip() for name, value, reason in rows]
        ]
        if self.shape and (self.mesh.model_parallel > 1 or min(self.mesh.replicas, self.mesh.shards) > 1):
            parts.append(draw(self.shape, self.mesh))
        if self.memory:
            parts.append(self.memory.lines() + ([self.way_to_fit] if self.way_to_fit else []))
        if self.changes:
            parts.append([f"change: {change}" for change in self.changes])
        if self.notes:
            parts.append([f"note: {note}" for note in self.notes])
        return "\n\n".join("\n".join(map(_printable, part)) for part in parts)


def _plain(value: Any) -> Any:
    if callable(value) or hasattr(value, "param_groups"):
        return getattr(value, "__name__", type(value).__name__)
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _text(value: Any) -> str:
    value = _plain(value)
    if isinstance(value, list):
        return " ".join(map(_text, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _printable(line: str) -> str:
    """A file's name may hold anything, and must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
