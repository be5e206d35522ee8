"""Keeps a script's own text, such as its paths, lines and errors, from acting as markup."""

import os
import re

from accel.printing import printable

_MARKDOWN = re.compile(r"([\\`*_{}\[\]<>()#+!|~&$@:])")


def one_line(text: str) -> str:
    """For a terminal."""
    return printable(" ".join(text.split()))


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\1", one_line(text))


def markdown_code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{one_line(text)}{padding}{fence}"


def short_path(path: str) -> str:
    """From the working folder, or for a library from its package."""
    return path.rpartition("-packages/")[2].removeprefix(os.getcwd().rstrip("/") + "/")
