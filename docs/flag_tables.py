"""Rewrites the flag tables of commands.md from the command's own parser: python docs/flag_tables.py."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

from accel.launchers.flags import build_parser

PAGE = Path(__file__).with_name("commands.md")
_HEADER = "| flag | meaning |\n|---|---|\n"
_TABLE = re.compile(re.escape(_HEADER) + r"(?:\|.*\n)*")


def with_current_tables(page: str) -> str:
    """Each command's section gets its own flags, and the page ends with those that several share."""
    commands = build_parser().commands
    groups = _groups(commands["train"])
    sections = re.split(r"(?m)^(?=## )", page)
    for index, section in enumerate(sections):
        name = section.partition("\n")[0].removeprefix("## ")
        if name in commands:
            own = [
                action
                for group in commands[name]._action_groups
                if str(group.title).capitalize() not in groups
                for action in group._group_actions
            ]
            table = _table(own)
            sections[index] = _TABLE.sub(table.replace("\\", "\\\\"), section)
        elif name == "Settings":
            tables = (f"### {title}\n\n{_table(group)}" for title, group in groups.items())
            sections[index] = section.partition("### ")[0] + "\n".join(tables)
    return "".join(sections)


def _groups(parser: argparse.ArgumentParser) -> dict[str, list[argparse.Action]]:
    # The first two are argparse's own, for positional arguments and --help.
    return {str(group.title).capitalize(): group._group_actions for group in parser._action_groups[2:]}


def _table(actions: Iterable[argparse.Action]) -> str:
    rows = [
        f"| `{_usage(action)}` | {action.help.replace('%%', '%')} |\n"
        for action in actions
        if action.option_strings
        and action.help
        and action.help != argparse.SUPPRESS
        and action.dest != "help"
    ]
    return _HEADER + "".join(rows)


def _usage(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ", ".join(action.option_strings)
    metavar = action.metavar or (
        "|".join(map(str, action.choices)) if action.choices else action.dest.upper()
    )
    value = metavar if isinstance(metavar, str) else " ".join(metavar)
    if action.nargs == argparse.OPTIONAL:
        value = f"[{value}]"
    elif action.nargs in (argparse.ONE_OR_MORE, argparse.ZERO_OR_MORE, argparse.REMAINDER):
        value += " ..."
    return f"{action.option_strings[0]} {value}".replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text("utf-8")), "utf-8")
