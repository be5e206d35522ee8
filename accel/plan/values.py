"""Checking one value against its setting's type and rules."""

import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args, get_origin

from accel.errors import SettingsError, suggest
from accel.plan.settings import Settings

FIELDS = {field.name: field for field in fields(Settings)}
LARGEST_INTEGER = 2**63 - 1


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def shown(value: Any) -> str:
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


def checked(name: str, value: Any, label: str) -> Any:
    """`value` as the setting's own type, or an error that calls it `label`."""
    annotation, rules = FIELDS[name].type, FIELDS[name].metadata
    kind = get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation
    if "bare" in rules and isinstance(value, bool):
        return rules["bare"] if value else FIELDS[name].default
    if name == "optimizer" and isinstance(value, (list, tuple)) and value and hasattr(value[0], "step"):
        return tuple(value)
    if (name == "optimizer" and (callable(value) or hasattr(value, "param_groups"))) or (
        name == "deepspeed_config" and isinstance(value, Mapping)
    ):
        return value
    if get_origin(kind) is not tuple:
        return scalar(kind, value, label, rules)
    element, *rest = get_args(kind)
    if rest == [...] and isinstance(value, (str, os.PathLike)):
        value = [value]
    is_list = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    if not is_list or (rest != [...] and len(value) != len(rest) + 1):
        wanted = (
            f"{len(rest) + 1} numbers ({' '.join(rules['names'])})" if "names" in rules else "a list of names"
        )
        raise SettingsError(f"{label} takes {wanted}, not {shown(value)}.")
    return tuple(scalar(element, item, label, rules) for item in value)


def scalar(kind: Any, value: Any, label: str, rules: Mapping[str, Any]) -> Any:
    """One bool, str, int or float, under the rules `choices`, `least`, `above` and `below`."""
    if kind is bool:
        if not isinstance(value, bool):
            raise SettingsError(f"{label} takes true or false, not {shown(value)}.")
        return value
    value = _text(value, label) if kind is str else _number(kind, value, label, rules)
    if "choices" not in rules:
        return value
    choice = value.strip().lower() if kind is str else value
    if choice not in rules["choices"]:
        known = [str(option) for option in rules["choices"]]
        raise SettingsError(
            f"{label} cannot be {shown(value)}.{suggest(str(value), known)} Use one of {', '.join(known)}."
        )
    return choice


def _text(value: Any, label: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise SettingsError(f"{label} takes some text, not {shown(value)}.")
    return text


def _number(kind: Any, value: Any, label: str, rules: Mapping[str, Any]) -> Any:
    wanted = "a whole number" if kind is int else "a finite number"
    if isinstance(value, bool) or not isinstance(value, Real):
        hint = " Write it without quotes." if isinstance(value, str) and value.strip()[:1].isdigit() else ""
        raise SettingsError(f"{label} takes {wanted}, not {shown(value)}.{hint}")
    number = int(value) if isinstance(value, Integral) else float(value)
    too_large = abs(number) > LARGEST_INTEGER and (kind is int or isinstance(number, int))
    if too_large or not math.isfinite(number) or (kind is int and number != int(number)):
        raise SettingsError(f"{label} takes {wanted}, not {shown(value)}.")
    if "least" in rules and number < rules["least"]:
        raise SettingsError(f"{label} must be at least {rules['least']}, not {number}.")
    if "above" in rules and number <= rules["above"]:
        raise SettingsError(f"{label} must be above {rules['above']}, not {number}.")
    if "below" in rules and number >= rules["below"]:
        raise SettingsError(f"{label} must be below {rules['below']}, not {number}.")
    return kind(number)
