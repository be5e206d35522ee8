"""Messages name a setting by its flag. This spells the flags as keywords for a caller in Python."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import wraps
from typing import ParamSpec, TypeVar

from accel.errors import AccelError
from accel.plan.plan import Plan
from accel.plan.values import FIELDS

P = ParamSpec("P")
R = TypeVar("R")

# Backticks hold a shell command, and quotes hold the user's own text. An apostrophe opens nothing.
_QUOTED = r"""`[^`]*`|(?<!\w)'(?:\\.|[^'\\])*'|(?<!\w)"(?:\\.|[^"\\])*\""""
_FLAG = r"(?<![^\s(])--(?P<name>[a-z][a-z0-9]*(?:-[a-z0-9]+)*)(?![\w/=-]|\.\w)"
# A number, a tuple of them, a constant, a placeholder such as RANK, or a quoted text.
_LITERAL = re.compile(r" (-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|\([-+\d.e, ]+\)|True|False|[A-Z]+|'[^']*')(?![\w-])")
_WORD = re.compile(r" ([a-z][a-z0-9]*(?:-[a-z0-9]+)*)")
_ADVICE = re.compile(r"\b(?:with|[Uu]se|[Tt]ry|[Aa]dd) $")


def names_keywords(**renamed: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a public function, so that its errors say `micro_batch=2` for `--micro-batch 2`.

    `renamed` gives the argument for a flag of another name, as in `model="family"`. Calls from accel's own
    code keep the flags: either a command made them, or an outer public function will do the spelling.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        names = {name: name for name in inspect.signature(function).parameters} | renamed

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except AccelError as error:
                if not sys._getframe(1).f_globals.get("__name__", "").startswith("accel."):
                    known = {name: name for name in kwargs} | names
                    error.args = (as_keywords(str(error), [*args, *kwargs.values()], known),)
                raise

        return call

    return decorate


def plan_in_keywords(plan: Plan) -> Plan:
    """The same plan, with keywords in its reasons, notes and advice."""

    def spelt(text: str) -> str:
        return as_keywords(text, [plan.settings.config, plan.settings.deepspeed_config], {})

    return replace(
        plan,
        choices={name: replace(choice, reason=spelt(choice.reason)) for name, choice in plan.choices.items()},
        notes=tuple(map(spelt, plan.notes)),
        changes=tuple(map(spelt, plan.changes)),
        way_to_fit=plan.way_to_fit and spelt(plan.way_to_fit),
    )


def as_keywords(text: str, arguments: Iterable[object], names: Mapping[str, str]) -> str:
    """Spell each flag of a setting, or of `names`, as a keyword. Text from `arguments` is left as it is."""
    paths = [str(argument) for argument in arguments if isinstance(argument, (str, os.PathLike))]
    # By parts, because a message may give a path in its absolute form.
    own = sorted({part for path in paths for part in path.split(os.sep) if "--" in part}, key=len)
    pattern = re.compile("|".join([*map(re.escape, reversed(own)), _QUOTED, _FLAG]))
    spelt, position, after_keyword = "", 0, False
    while match := pattern.search(text, position):
        between, name = text[position : match.start()], (match["name"] or "").replace("-", "_")
        position = match.end()
        if name.startswith("no_") and _is_switch(name[3:]):
            name, value = name[3:], "False"
        elif name not in names and name not in FIELDS:
            spelt, after_keyword = spelt + between + match[0], False
            continue
        else:
            value, position = _value(name, text, position)
        if name == "nproc" and value and name not in names:
            # No keyword starts processes, so this is advice for the launcher, unless the caller passed it.
            spelt += f"{' under ' if after_keyword and between == ' ' else between}"
            spelt, after_keyword = f"{spelt}`accel launch --nproc {value}`", False
            continue
        in_a_list = after_keyword and between == " "
        spelt += ", " if in_a_list else between
        # Elsewhere a switch is only named: "set by tf32" holds for False too.
        if not value and _is_switch(name) and (in_a_list or _ADVICE.search(spelt)):
            value = "True"
        spelt, after_keyword = spelt + names.get(name, name) + (f"={value}" if value else ""), True
    return spelt + text[position:]


def _value(name: str, text: str, position: int) -> tuple[str, int]:
    """The value that follows a flag, as Python writes it, or "" if there is none; and where it ends."""
    if literal := _LITERAL.match(text, position):
        return literal[1], literal.end()
    word = _WORD.match(text, position)
    limits = FIELDS[name].metadata if name in FIELDS else {}
    if word and word[1] in (*limits.get("choices", ()), *limits.get("usual", ())):
        return f'"{word[1]}"', word.end()
    return "", position


def _is_switch(name: str) -> bool:
    return name in FIELDS and FIELDS[name].type in (bool, bool | None)
