"""JSON as people write config files: with comments and trailing commas, in any common encoding."""

import json
import re
from pathlib import Path
from typing import Any

from accel.errors import DataError, SettingsError
from accel.plan.values import shown
from accel.textfiles import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

# An unfinished string or comment matches too, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_STRUCTURE = re.compile(rf"{_STRING}|[\[\]{{}}]|,(?=\s*[\]}}])")


def read_json(path: str | Path) -> dict[str, Any]:
    """The object in a config file."""
    return parse_json(config_text(path), str(path))


def config_text(path: str | Path) -> str:
    try:
        return read_text(path, MAX_BYTES)
    except DataError as error:
        raise SettingsError(str(error)) from None


def parse_json(text: str, name: str) -> dict[str, Any]:
    plain = _without_trailing_commas(_COMMENT.sub(_blank_comment, text), name)
    if not plain.strip():
        raise SettingsError(f"{name} is empty. Write its settings between {{ and }}.")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise SettingsError(f"{name} has the key {shown(key)} twice. Keep one.")
            found[key] = value
        return found

    try:
        content = json.loads(plain, object_pairs_hook=without_repeats, parse_int=_integer)
    except json.JSONDecodeError as error:
        raise SettingsError(
            f"{name}, line {error.lineno}, column {error.colno}, is not JSON: "
            f"{error.msg.removesuffix(' at')}. Text needs double quotes, and entries need commas."
        ) from None
    if not isinstance(content, dict):
        raise SettingsError(
            f"{name} holds {shown(content)}, not an object. Write its settings between {{ and }}."
        )
    return content


def _integer(digits: str) -> int | float:
    # Python refuses to convert thousands of digits. As a float it is refused later, by its key.
    return int(digits) if len(digits) < 100 else float(digits)


def _blank_comment(match: re.Match[str]) -> str:
    """Spaces keep the lines and columns of later errors. An unclosed comment stays, and is such an error."""
    if match[1] or (match[0].startswith("/*") and not match[0][2:].endswith("*/")):
        return match[0]
    return re.sub(r"[^\n]", " ", match[0])


def _without_trailing_commas(text: str, name: str) -> str:
    depth = 0

    def visit(match: re.Match[str]) -> str:
        nonlocal depth
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
        if depth > MAX_DEPTH:
            raise SettingsError(f"{name} nests more than {MAX_DEPTH} levels deep. Is it a config file?")
        if depth < 0:
            raise SettingsError(
                f"{name}, line {text.count(chr(10), 0, match.start()) + 1}, has a stray {match[0]}."
            )
        return " " if match[0] == "," else match[0]

    return _STRUCTURE.sub(visit, text)
