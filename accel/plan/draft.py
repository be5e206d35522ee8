"""A plan while it is being decided."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import Any

from accel.plan.machine import Machine
from accel.plan.resolve import Precedence, Request
from accel.plan.shape import ModelShape


class Draft:
    """Each step of the planner reads the settings so far, and changes one only together with a reason."""

    def __init__(self, request: Request, machine: Machine, shape: ModelShape | None) -> None:
        self.request = request
        self.machine = machine
        self.capabilities = machine.capabilities
        self.shape = shape
        self.settings = request.settings
        self.reasons: dict[str, str] = {}
        self.notes = list(request.notes)
        # Reason to the flags and keys that it leaves without effect.
        self.idle: dict[str, list[str]] = {}

    @property
    def model_ranks(self) -> int:
        """Ranks that hold one copy of the model between them."""
        return self.settings.pipeline * self.settings.tensor_parallel

    @property
    def data_parallel(self) -> int:
        return self.machine.world_size // self.model_ranks

    def fork(self) -> Draft:
        """A copy on which to try a layout."""
        other = copy(self)
        other.reasons, other.notes = dict(self.reasons), list(self.notes)
        other.idle = {reason: list(origins) for reason, origins in self.idle.items()}
        return other

    def choose(self, name: str, value: Any, reason: str) -> None:
        self.settings = replace(self.settings, **{name: value})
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

    def wish(self, name: str) -> str:
        """What was asked for, as a message names it: "--zero 2", or a file's key and its value."""
        value, origin = getattr(self.request.settings, name), self.request.origin(name)
        if self.request.precedence(name) == Precedence.GIVEN:
            return f"{origin} {value}"
        return f"{origin} ({value})" if self.request.asked(name) else f"{name} {value} ({origin})"

    def insisted(self, name: str) -> bool:
        """Whether it was asked of accel itself. A DeepSpeed config's layout bends to the engine instead."""
        return self.request.precedence(name) in (Precedence.CONFIG, Precedence.GIVEN)

    def no_effect(self, reason: str, *names: str) -> None:
        """Say so of those among `names` that the user asked for."""
        for name in names:
            if self.request.asked(name):
                self.idle.setdefault(reason, []).append(self.request.origin(name))
