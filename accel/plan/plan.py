"""What the planner decided."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from accel.plan.fit.estimate import Memory
from accel.plan.layout import MeshShape, draw, mesh_of
from accel.plan.machine import Machine
from accel.plan.schedule import Schedule
from accel.plan.settings import ResolvedSettings
from accel.plan.shape import ModelShape
from accel.plan.values import FIELDS
from accel.printing import printable


@dataclass(frozen=True)
class Choice:
    value: Any
    reason: str


@dataclass(frozen=True)
class Plan:
    """Every choice for a run, each with its reason. Print it to read them.

    Example:
        ```python
        plan = accel.prepare(model).plan
        print(plan.precision, plan.choices["precision"].reason, plan.mesh, plan.memory.peak)
        ```
    """

    settings: ResolvedSettings
    choices: Mapping[str, Choice]
    schedule: Schedule
    machine: Machine
    shape: ModelShape
    memory: Memory
    # Where the estimate does not fit: other settings, or the devices that are needed.
    way_to_fit: str | None = None
    # What the user should know that is no single setting's reason.
    notes: tuple[str, ...] = ()
    # Keys of a DeepSpeed config that go to that engine as they are.
    passed_on: Mapping[str, Any] = field(default_factory=dict)
    # If not, the parameter groups of a user's own optimizer keep their learning rates.
    lr_was_given: bool = False
    # What `accel.prepare` did to the model, the optimizer and the process.
    changes: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return self.machine.world_size

    @property
    def parameters(self) -> int:
        return self.shape.parameters

    @property
    def mesh(self) -> MeshShape:
        return mesh_of(self.settings, self.world_size)

    @property
    def data_parallel(self) -> int:
        return self.mesh.data_parallel

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look names up before the fields exist.
        state = self.__dict__
        if name in state.get("choices", ()):
            return state["choices"][name].value
        if name in FIELDS and "settings" in state:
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
            "mesh": self.mesh._asdict(),
            "memory": self.memory.to_json(),
            "fits": self.memory.fits,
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
        shape, mesh = self.shape, self.mesh
        trainable = "" if shape.trainable == shape.parameters else f"{shape.trainable:,} trainable"
        rows.append(("parameters", f"{shape.parameters:,}", trainable))
        name_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        parts = [
            [f"{name:{name_width}}  {value:{value_width}}  {reason}".rstrip() for name, value, reason in rows]
        ]
        if mesh.is_split or (mesh.replicas > 1 and mesh.shards > 1):
            parts.append(draw(shape, mesh))
        parts.append(self.memory.lines() + ([self.way_to_fit] if self.way_to_fit else []))
        if self.changes:
            parts.append([f"change: {change}" for change in self.changes])
        if self.notes:
            parts.append([f"note: {note}" for note in self.notes])
        return printable("\n\n".join("\n".join(part) for part in parts))


def _plain(value: object) -> object:
    if callable(value) or hasattr(value, "param_groups"):
        return getattr(value, "__name__", type(value).__name__)
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _text(value: object) -> str:
    value = _plain(value)
    if isinstance(value, list):
        return " ".join(map(_text, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
