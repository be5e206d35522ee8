"""Merging flags, a DeepSpeed config, a config file and defaults into one request."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from accel.errors import SettingsError
from accel.plan.configfile import read_config
from accel.plan.ds_config.reader import read_deepspeed_config
from accel.plan.ds_config.section import DeepSpeedConfig
from accel.plan.settings import Settings
from accel.plan.values import FIELDS, checked, flag, setting_name, shown


class Precedence(IntEnum):
    DEFAULT = 0
    # What DeepSpeed would do where its config is silent.
    IMPLIED = 1
    CONFIG = 2
    DEEPSPEED = 3
    GIVEN = 4


@dataclass(frozen=True)
class Origin:
    precedence: Precedence
    # The flag or the file's key; for a value that nobody wrote, the reason.
    label: str


_DEFAULT = Origin(Precedence.DEFAULT, "the default")


@dataclass(frozen=True)
class Request:
    """Valid settings, and where each came from."""

    settings: Settings
    origins: Mapping[str, Origin] = field(default_factory=dict)
    # For each setting that was given twice, the value that lost.
    overridden: Mapping[str, str] = field(default_factory=dict)
    deepspeed: DeepSpeedConfig | None = None
    notes: tuple[str, ...] = ()

    def precedence(self, name: str) -> Precedence:
        return self.origins.get(name, _DEFAULT).precedence

    def origin(self, name: str) -> str:
        return self.origins.get(name, _DEFAULT).label

    def asked(self, name: str) -> bool:
        """Whether the user wrote it, as a flag, a keyword or in a file."""
        return self.precedence(name) >= Precedence.CONFIG


def resolve(
    given: Mapping[str, object], defaults: Mapping[str, object] | None = None, unused: Collection[str] = ()
) -> Request:
    """Check and merge settings. None counts as not given.

    `defaults` are the caller's own, and rank below the files. `unused` names settings, or groups of them,
    that the caller does not act on; the plan says so of any that were asked for.
    """
    flags = _checked(given, None)
    layers = [{name: (value, _DEFAULT) for name, (value, _) in _checked(defaults or {}, None).items()}]
    config = _read_config(flags["config"][0]) if "config" in flags else {}
    deepspeed = None
    if chosen := flags.get("deepspeed_config") or config.get("deepspeed_config"):
        deepspeed = read_deepspeed_config(chosen[0])
        implied = {
            name: (value, Origin(Precedence.IMPLIED, why)) for name, (value, why) in deepspeed.implied.items()
        }
        written = {
            name: (value, Origin(Precedence.DEEPSPEED, f"{key} in {deepspeed.name}"))
            for name, (value, key) in deepspeed.values.items()
        }
        layers += [implied, config, written, flags]
    else:
        layers += [config, flags]

    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    overridden: dict[str, str] = {}
    for layer in layers:
        for name, (value, origin) in layer.items():
            if name in values and values[name] != value and origins[name].precedence >= Precedence.CONFIG:
                overridden[name] = f"{origins[name].label} ({shown(values[name])})"
            values[name], origins[name] = value, origin
    notes = tuple(
        f"{origin.label} has no effect here: it belongs to the accel command."
        for name, origin in origins.items()
        if origin.precedence >= Precedence.CONFIG
        and (name in unused or FIELDS[name].metadata["group"] in unused)
    )
    request = Request(Settings(**values), origins, overridden, deepspeed, notes)
    if not request.settings.split[0]:
        raise SettingsError(f"{request.origin('split')} leaves nothing to train on. Try 90 5 5.")
    return request


def _read_config(path: str) -> dict[str, tuple[Any, Origin]]:
    content = read_config(path)
    if {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"} & content.keys():
        raise SettingsError(f"{path} is a DeepSpeed config. Pass it as --deepspeed-config.")
    config = _checked(content, path)
    if "config" in config:
        raise SettingsError(f"{path} names another config file, and they do not chain. Merge the two.")
    return config


def _checked(values: Mapping[str, object], file: str | None) -> dict[str, tuple[Any, Origin]]:
    found: dict[str, tuple[Any, Origin]] = {}
    where = f" in {file}" if file else ""
    for key, value in values.items():
        name = setting_name(key, where)
        if value is None:
            continue
        if name in found:
            raise SettingsError(f"{name.rstrip('_')} is given twice{where}, in two spellings. Keep one.")
        origin = (
            Origin(Precedence.CONFIG, name.rstrip("_") + where)
            if file
            else Origin(Precedence.GIVEN, flag(name))
        )
        found[name] = (checked(name, value, origin.label), origin)
    return found
