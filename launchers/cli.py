"""The `accel` command. Nothing heavy is imported until the command is known."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from accel.errors import AccelError
from accel.launchers.flags import parse
from accel.launchers.terminal import error_line, warning_line
from accel.simulators import startup


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 2, after one message, for a mistake of the user's."""
    try:
        return run(sys.argv[1:] if argv is None else argv)
    except AccelError as error:
        print(error_line(error), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("accel: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def run(argv: Sequence[str]) -> int:
    """`main`, but errors are raised."""
    for stream in (sys.stdout, sys.stderr):
        if getattr(stream, "errors", None) == "strict" and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        args = parse([str(word) for word in argv])
    except SystemExit:  # After --help or --version.
        return 0
    startup.load_for_command(getattr(args, "backend", None))
    # Whoever runs the command has no use for the line of source that warned.
    usual, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        return import_module(f"accel.launchers.commands.{args.command}").run(args)
    finally:
        warnings.formatwarning = usual


def _format_warning(message: Warning | str, *where: object, **source: object) -> str:
    return warning_line(message) + "\n"
