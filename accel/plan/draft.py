"""A plan while it is being decided."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

from accel.plan.engines import ENGINES, EngineKind
from accel.plan.layout import MeshShape, mesh_of
from accel.plan.machine import Machine
from accel.plan.resolve import Precedence, Request
from accel.plan.shape import ModelShape


class Draft:
    """Each step of the planner reads the settings so far, and changes one only together with a reason."""

    def __init__(self, request: Request, machine: Machine, shape: ModelShape) -> None:
        self.request = request
        self.machine = machine
        self.capabilities = machine.capabilities
        self.shape = shape
        self.settings = request.settings
        self.reasons: dict[str, str] = {}
        self.notes = list(request.notes)
        # For each reason, the flags and keys that it leaves without effect.
        self.without_effect: dict[str, list[str]] = {}

    @property
    def mesh(self) -> MeshShape:
        return mesh_of(self.settings, self.machine.world_size)

    @property
    def engine(self) -> EngineKind:
        """The engine, once "auto" has been settled."""
        return ENGINES[self.settings.engine]

    def fork(self) -> Draft:
        """A copy on which to try a layout."""
        other = copy(self)
        other.reasons, other.notes = dict(self.reasons), list(self.notes)
        other.without_effect = {reason: list(origins) for reason, origins in self.without_effect.items()}
        return other

    def choose(self, name: str, value: object, reason: str) -> None:
        if getattr(self.settings, name) != value:
            self.settings = replace(self.settings, **{name: value})  # type: ignore[arg-type]
        self.reasons[name] = reason

    def reason(self, name: str) -> str:
        """Why a setting has its value."""
        request = self.request
        reason = self.reasons.get(name) or (
            f"set by {request.origin(name)}" if request.asked(name) else request.origin(name)
        )
        if name in request.overridden:
            reason += f"; {request.origin(name)} won over {request.overridden[name]}"
        if (
            request.deepspeed
            and name in request.deepspeed.automatic
            and request.precedence(name) != Precedence.DEEPSPEED
        ):
            reason += f'; {request.deepspeed.automatic[name]} is "auto"'
        return reason

    def as_written(self, name: str) -> str:
        """A setting as the user wrote it, for a message: "--zero 2", or a file's key and its value."""
        value, origin = getattr(self.request.settings, name), self.request.origin(name)
        if self.request.precedence(name) == Precedence.GIVEN:
            return f"{origin} {value}"
        return f"{origin} ({value})" if self.request.asked(name) else f"{name} {value} ({origin})"

    def is_binding(self, name: str) -> bool:
        """Whether it is one of accel's own settings. A DeepSpeed config's layout adapts to the engine."""
        return self.request.precedence(name) in (Precedence.CONFIG, Precedence.GIVEN)

    def no_effect(self, reason: str, *names: str) -> None:
        """Note that these settings have no effect, if the user asked for them."""
        for name in names:
            if self.request.asked(name):
                self.without_effect.setdefault(reason, []).append(self.request.origin(name))
