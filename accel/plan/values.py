"""Checking one value against its setting's type and limits."""

import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral, Real
from types import UnionType
from typing import Any, TypedDict, Union, cast, get_args, get_origin

from accel.errors import SettingsError, suggest
from accel.plan.settings import Settings

FIELDS = {field.name: field for field in fields(Settings)}
LARGEST_INTEGER = 2**63 - 1


class Limits(TypedDict, total=False):
    """What a value must be, beyond its type."""

    choices: Sequence[str | int]
    # Names that are matched as choices are, where a plug-in may add others.
    usual: Sequence[str]
    least: float
    above: float
    below: float
    # What the numbers of a tuple are called.
    names: Sequence[str]


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def shown(value: object) -> str:
    """A user's value for a message: short, with control characters escaped."""
    if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        return "a number beyond 64 bits"
    return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)


def setting_name(key: object, where: str) -> str:
    """The field that `key` names. "micro-batch", "micro_batch" and "--micro-batch" are the same."""
    name = str(key).strip().removeprefix("--").replace("-", "_").lower()
    name = "from_" if name == "from" else name
    if name not in FIELDS:
        hint = suggest(name, (known.rstrip("_") for known in FIELDS))
        raise SettingsError(
            f"Unknown setting {shown(key)}{where}.{hint} `accel train --help` lists them all."
        )
    return name


def value_type(name: str) -> type:
    """The type in which a flag or a file gives this setting: the first that its annotation allows."""
    annotation = FIELDS[name].type
    return cast(type, get_args(annotation)[0] if get_origin(annotation) in (Union, UnionType) else annotation)


def checked(name: str, value: object, label: str) -> Any:
    """`value` as the setting's own type, or an error that calls it `label`."""
    field = FIELDS[name]
    kind, limits = value_type(name), cast(Limits, field.metadata)
    if "bare" in field.metadata and isinstance(value, bool):
        return field.metadata["bare"] if value else field.default
    if name == "optimizer" and isinstance(value, (list, tuple)) and value and hasattr(value[0], "step"):
        return tuple(value)
    if (name == "optimizer" and (callable(value) or hasattr(value, "param_groups"))) or (
        name == "deepspeed_config" and isinstance(value, Mapping)
    ):
        return value
    if get_origin(kind) is not tuple:
        return scalar(kind, value, label, limits)
    element, *rest = get_args(kind)
    if rest == [...] and isinstance(value, (str, os.PathLike)):
        value = [value]
    if (
        not isinstance(value, Sequence)
        or isinstance(value, (str, bytes))
        or (rest != [...] and len(value) != len(rest) + 1)
    ):
        wanted = (
            f"{len(rest) + 1} numbers ({' '.join(limits['names'])})"
            if "names" in limits
            else "a list of names"
        )
        raise SettingsError(f"{label} takes {wanted}, not {shown(value)}.")
    return tuple(scalar(element, item, label, limits) for item in value)


def scalar(kind: type, value: object, label: str, limits: Limits) -> Any:
    """One bool, str, int or float, within its limits."""
    if kind is bool:
        if not isinstance(value, bool):
            raise SettingsError(f"{label} takes true or false, not {shown(value)}.")
        return value
    plain = _text(value, label) if kind is str else _number(kind, value, label, limits)
    choice = plain.strip().lower() if isinstance(plain, str) else plain
    if "choices" not in limits:
        return choice if "usual" in limits else plain
    if choice not in limits["choices"]:
        known = [str(option) for option in limits["choices"]]
        raise SettingsError(
            f"{label} cannot be {shown(plain)}.{suggest(str(plain), known)} Use one of {', '.join(known)}."
        )
    return choice


def _text(value: object, label: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise SettingsError(f"{label} takes some text, not {shown(value)}.")
    return text


def _number(kind: type, value: object, label: str, limits: Limits) -> float:
    wanted = "a whole number" if kind is int else "a finite number"
    if isinstance(value, bool) or not isinstance(value, Real):
        hint = " Write it without quotes." if isinstance(value, str) and value.strip()[:1].isdigit() else ""
        raise SettingsError(f"{label} takes {wanted}, not {shown(value)}.{hint}")
    number = int(value) if isinstance(value, Integral) else float(value)
    too_large = abs(number) > LARGEST_INTEGER and (kind is int or isinstance(number, int))
    if too_large or not math.isfinite(number) or (kind is int and number != int(number)):
        raise SettingsError(f"{label} takes {wanted}, not {shown(value)}.")
    if "least" in limits and number < limits["least"]:
        raise SettingsError(f"{label} must be at least {limits['least']}, not {number}.")
    if "above" in limits and number <= limits["above"]:
        raise SettingsError(f"{label} must be above {limits['above']}, not {number}.")
    if "below" in limits and number >= limits["below"]:
        raise SettingsError(f"{label} must be below {limits['below']}, not {number}.")
    return kind(number)
