"""`accel rehearse`: what a script will do on hardware that is not here."""

import argparse
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from accel.backends.selection import SIMULATORS, backend_names, has_device_files
from accel.errors import SettingsError, suggest
from accel.launchers.commands.launch import program_of
from accel.rehearsal import recording
from accel.rehearsal.report import Report
from accel.rehearsal.session import REFERENCE, Request, rehearse
from accel.simulators import startup

if TYPE_CHECKING:
    from accel.rehearsal.full_size.report import FullSizeReport

STEPS, SECONDS = 5, 90
# Fewer steps reach the peak, and each takes longer.
FULL_SIZE_STEPS, FULL_SIZE_SECONDS = 2, 600
_MAX_RANKS = 16


def run(args: argparse.Namespace) -> int:
    startup.cancel()
    program = program_of(args, "rehearse")
    _check(args)
    # So that a cancelled CI job removes its scratch files too.
    usual = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        report = _at_full_size(args, program) if args.hardware else _port(args, program)
    finally:
        signal.signal(signal.SIGTERM, usual)
    if args.json != "-":
        print(report.markdown() if args.markdown == "-" else report.text())
    _write(args.json, json.dumps(report.to_json(), indent=2))
    if args.markdown != "-":
        _write(args.markdown, report.markdown())
    return int(not report.passed)


def _at_full_size(args: argparse.Namespace, program: list[str]) -> "FullSizeReport":
    from accel.rehearsal.full_size import rehearse_at_full_size

    steps, seconds = args.steps or FULL_SIZE_STEPS, args.timeout or FULL_SIZE_SECONDS
    return rehearse_at_full_size(args.hardware, program, steps, seconds)


def _port(args: argparse.Namespace, program: list[str]) -> Report:
    against = recording.read(Path(args.against)) if args.against else None
    if against and args.nproc and args.nproc != (against.nproc or 1):
        raise SettingsError(f"{args.against} was recorded on {against.nproc or 1} ranks. Leave --nproc out.")
    backends, notes = _backends(args)
    request = Request(
        program,
        backends,
        steps=args.steps or (against.steps if against else STEPS),
        timeout=args.timeout or SECONDS,
        nproc=args.nproc or (against.nproc if against else None),
        against=against,
        adds_reference=REFERENCE not in backends and not (args.record or against),
    )
    if not 1 <= (request.nproc or 1) <= _MAX_RANKS:
        raise SettingsError(f"A rehearsal runs 1 to {_MAX_RANKS} ranks. For a larger job, give --for.")
    report, recorded = rehearse(request, _show_progress)
    if args.record and any(recorded.traces.values()):
        recording.write(Path(args.record), recorded)
        notes.append(f"The run is recorded in {args.record}. Compare another with --against.")
    elif args.record:
        notes.append(f"The script computed nothing to record, so {args.record} was not written.")
    if against and not any(outcome.values_compared for outcome in report.outcomes) and report.passed:
        raise SettingsError(
            f"No value of this run is in {args.against}. Record the same script and arguments."
        )
    return replace(report, notes=notes)


def _backends(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The backends to run on, and a note for each simulator that is left out."""
    if args.on is not None:
        names = list(dict.fromkeys(args.on.lower().replace(",", " ").split()))
        known = backend_names()
        for name in names or [""]:
            if name not in known:
                raise SettingsError(
                    f"--on names no backend {name!r}.{suggest(name, known)} Use {', '.join(known)}."
                )
        if args.record and names[1:]:
            raise SettingsError("--record stores one run. Name one backend after --on.")
        return sorted(names, key=lambda name: name != REFERENCE), []
    selected = os.environ.get("ACCEL_BACKEND", "").strip().lower()
    if args.record or (args.against and (selected or has_device_files())):
        return [selected or "auto"], []
    missing = [name for name in sorted(SIMULATORS) if not startup.driver(name).is_set_up()]
    notes = [f"{name} was left out. `accel setup {name}` adds it." for name in missing]
    return [REFERENCE, *(name for name in sorted(SIMULATORS) if name not in missing)], notes


def _check(args: argparse.Namespace) -> None:
    """Before anything runs."""
    for flag in ("steps", "timeout", "nproc"):
        value = getattr(args, flag)
        if value is not None and not 0 < value <= 10**6:
            raise SettingsError(f"--{flag} must be above 0 and at most a million, not {value:g}.")
    for flag in ("on", "nproc", "record", "against") if args.hardware else ():
        if getattr(args, flag) is not None:
            raise SettingsError(f"--for runs one rank of that hardware, with no values. Leave --{flag} out.")
    if args.json == args.markdown == "-":
        raise SettingsError("Only one of --json and --markdown can go to standard output.")
    for flag in ("json", "markdown", "record"):
        name = getattr(args, flag)
        if name is None or (name == "-" and flag != "record"):
            continue
        path = Path(name)
        if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
            raise SettingsError(f"--{flag} cannot write {name!r}. Name a file in a folder that exists.")
        is_foreign = (
            flag == "record" and path.is_file() and path.stat().st_size and not recording.is_recording(path)
        )
        if path.suffix == ".py" or is_foreign:
            raise SettingsError(
                f"--{flag} would overwrite {name}. Give it a file of its own, then the script."
            )


def _show_progress(backend: str) -> None:
    if sys.stderr.isatty():
        print(f"Running on {backend}…", file=sys.stderr, flush=True)


def _write(name: str | None, text: str) -> None:
    if name == "-":
        print(text)
    elif name:
        try:
            Path(name).write_text(text + "\n", "utf-8")
        except OSError as error:
            raise SettingsError(f"Cannot write {name}: {error.strerror}.") from None
