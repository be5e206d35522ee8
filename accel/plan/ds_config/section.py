"""Walking a DeepSpeed config so that no key goes unaccounted for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from accel.errors import SettingsError, suggest
from accel.plan.ds_config.keys import NO_EFFECT, PASSED_SIZES, PASSED_SWITCHES, REFUSED
from accel.plan.values import Limits, checked, scalar, shown

if TYPE_CHECKING:
    from typing_extensions import Unpack

AUTO = "auto"


@dataclass
class DeepSpeedConfig:
    """What one config says. Keys are dotted paths."""

    name: str
    # For each setting, its value and the key that gave it.
    values: dict[str, tuple[Any, str]] = field(default_factory=dict)
    # For each setting that the file leaves out, what DeepSpeed would do and why.
    implied: dict[str, tuple[Any, str]] = field(default_factory=dict)
    # For each setting, its key if that is "auto".
    automatic: dict[str, str] = field(default_factory=dict)
    scheduler: str | None = None
    # The scheduler's parameters that are no setting.
    scheduler_options: dict[str, Any] = field(default_factory=dict)
    # The keys for DeepSpeed itself, with their values, which may be "auto".
    passed_on: dict[str, Any] = field(default_factory=dict)
    # The keys that have no effect, with the reasons.
    no_effect: dict[str, str] = field(default_factory=dict)


class Section:
    """One object of the config. Reading a key accounts for it, and `close` deals with the others."""

    def __init__(self, config: DeepSpeedConfig, path: str, content: object) -> None:
        if not isinstance(content, Mapping):
            raise SettingsError(f"{path} in {config.name} takes an object in {{ }}, not {shown(content)}.")
        self.config = config
        self.path = path
        self.content = content
        self._read: set[str] = set()

    def key(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def label(self, name: str) -> str:
        return f"{self.key(name)} in {self.config.name}"

    def raw(self, name: str) -> object:
        self._read.add(name)
        value = self.content.get(name)
        return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else value

    def get(self, name: str, kind: type, **limits: Unpack[Limits]) -> object:
        """The checked value, or AUTO, or None where the key is absent."""
        value = self.raw(name)
        return value if value is None or value is AUTO else scalar(kind, value, self.label(name), limits)

    def honour(self, name: str, setting: str, otherwise: object = None) -> None:
        """Read a key into a setting. `otherwise` is DeepSpeed's default."""
        value = self.raw(name)
        if value is AUTO:
            self.config.automatic.setdefault(setting, self.key(name))
        elif value is not None:
            self.assign(name, setting, checked(setting, value, self.label(name)))
        elif otherwise is not None:
            self.imply(
                setting, otherwise, f"DeepSpeed's default, as {self.config.name} has no {self.key(name)}"
            )

    def assign(self, name: str, setting: str, value: object) -> None:
        self.config.values[setting] = (value, self.key(name))

    def imply(self, setting: str, value: object, reason: str) -> None:
        self.config.implied[setting] = (value, reason)

    def pass_on(self, name: str, kind: type, **limits: Unpack[Limits]) -> None:
        if (value := self.get(name, kind, **limits)) is not None:
            self.config.passed_on[self.key(name)] = value

    def ignore(self, name: str, reason: str) -> None:
        if self.raw(name) is not None:
            self.config.no_effect[self.key(name)] = reason

    @contextmanager
    def section(self, name: str) -> Iterator[Section]:
        """The object under a key, empty where it is absent."""
        content = self.raw(name)
        child = Section(self.config, self.key(name), {} if content is None else content)
        yield child
        child.close()

    def close(self) -> None:
        table = "bf16" if self.path == "bfloat16" else self.path
        refused, no_effect = REFUSED.get(table, {}), NO_EFFECT.get(table, {})
        for name, value in self.content.items():
            if name in self._read or str(name).startswith(("_comment", "//")):
                continue
            if name in refused and _switched_on(value):
                raise SettingsError(f"{self.label(name)} cannot be used: {refused[name]}. Remove the key.")
            if name not in refused and name not in no_effect:
                known = [*self._read, *refused, *no_effect]
                if self._is_the_scripts(str(name), known):
                    self.config.no_effect[self.key(name)] = "DeepSpeed has no such key, and ignores it too"
                    continue
                hint = suggest(str(name), known)
                raise SettingsError(
                    f"Unknown key {shown(self.key(str(name)))} in {self.config.name}.{hint} "
                    "Correct it or remove it."
                )
            self.config.no_effect[self.key(name)] = no_effect.get(name, "it is switched off")

    def _is_the_scripts(self, name: str, known: list[str]) -> bool:
        """Scripts keep keys of their own at the top. A near miss, or a section's key, is a mistake there."""
        misplaced = (*PASSED_SIZES, *PASSED_SWITCHES, "stage", "offload_optimizer", "offload_param")
        return not (self.path or name in misplaced or get_close_matches(name.lower()[:200], known, 1, 0.8))


def _switched_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("enabled", True) not in (False, AUTO)
    return value not in (None, False, -1)
