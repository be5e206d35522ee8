"""`accel doctor`: what this machine offers, why not the rest, and whether it works."""

import argparse
import json
import platform
import warnings
from pathlib import Path
from typing import Any

import accel
from accel.backends.reporting import format_bytes
from accel.backends.selection import SIMULATORS, backend_names, select, why_unavailable
from accel.errors import SettingsError
from accel.launchers.terminal import printable
from accel.plan.machine import describe
from accel.testing.conformance import check_backend


def run(args: argparse.Namespace) -> int:
    """Exit 1 where the backend in force fails a check."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* backend is present but unusable")  # The report says so.
        facts = _facts(args.backend)
    report = check_backend(select(args.backend)[0], quick=not args.check)
    if args.json:
        text = json.dumps({**facts, "passed": report.passed, "checks": report.to_json()}, indent=2)
    elif args.check:
        text = f"{report}\n\n## Machine\n\n```\n{_as_text(facts)}\n```"
    else:
        failures = [f"{'':12}{failure.name}: {failure.detail}" for failure in report.failures]
        text = "\n".join([_as_text(facts), f"{'self-test':12}{report.summary}", *failures])
    print(printable(text))
    if args.out:
        try:
            Path(args.out).write_text(text + "\n", "utf-8", "backslashreplace")
        except OSError as error:
            raise SettingsError(f"Cannot write {args.out}: {error.strerror}. Choose another --out.") from None
    return 0 if report.passed else 1


def _facts(backend: str | None) -> dict[str, Any]:
    import torch

    hw, reason = select(backend)
    machine, capabilities = describe(backend), hw.capabilities
    # Loading a simulator changes the process for good, so it is only listed.
    tried = [name for name in backend_names() if name not in SIMULATORS or name == hw.name]
    return {
        "backend": hw.name,
        "reason": reason,
        "hardware": capabilities.hardware,
        "simulated": capabilities.simulated,
        "simulation": capabilities.simulation,
        "devices": machine.device_count,
        "memory": machine.device_memory,
        "dtypes": sorted(capabilities.dtypes),
        "native": [name for name in ("bf16", "fp16") if getattr(capabilities, f"native_{name}")],
        "mask_format": capabilities.mask_format,
        "collectives": capabilities.collective_backend,
        "fused_kernels": sorted(capabilities.fused_kernels),
        "backends": {
            name: {"available": (problem := why_unavailable(name)) is None, "problem": problem}
            for name in tried
        },
        "libraries": {
            name: {"version": library.version, "problem": library.problem, "lacks": dict(library.lacks)}
            for name, library in (("apex", machine.apex), ("deepspeed", machine.deepspeed))
        },
        "versions": {
            "accel": accel.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **hw.versions(),
            "system": platform.platform(),
        },
    }


def _as_text(facts: dict[str, Any]) -> str:
    native = f"native: {', '.join(facts['native'])}" if facts["native"] else "no native half precision"
    simulation = ", a simulation on the CPU" if facts["simulated"] else ""
    rows = [
        ("backend", f"{facts['backend']}{simulation} ({facts['reason']})"),
        *([("simulation", f"under {facts['simulation']}")] if facts["simulation"] else []),
        ("hardware", f"{facts['devices']} × {facts['hardware']}, {format_bytes(facts['memory'])}"),
        ("dtypes", f"{', '.join(facts['dtypes'])} ({native})"),
        ("masks", facts["mask_format"]),
        ("collectives", facts["collectives"]),
        ("kernels", ", ".join(facts["fused_kernels"]) or "none fused"),
        ("versions", ", ".join(f"{name} {version}" for name, version in facts["versions"].items())),
        ("", ""),
    ]
    for name, backend in facts["backends"].items():
        rows.append((name, "available" if backend["available"] else f"not available: {backend['problem']}"))
    for name in sorted(SIMULATORS.keys() - facts["backends"].keys()):
        rows.append((name, f"a simulation, used only on request: ACCEL_BACKEND={name}"))
    for name, library in facts["libraries"].items():
        rows.append((name, library["problem"] or library["version"] or "installed"))
        rows += [
            ("", f"no {part}: {why}") for part, why in library["lacks"].items() if not library["problem"]
        ]
    return "\n".join(f"{name:11} {value}".rstrip() for name, value in rows) + "\n"
