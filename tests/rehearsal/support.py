import json
from pathlib import Path
from types import SimpleNamespace

from accel.launchers.cli import main

SCRIPTS = Path(__file__).with_name("scripts")


def rehearse(capfd, folder, *words):
    """The command's exit code, what it printed, and the JSON's fields."""
    capfd.readouterr()
    code = main(["rehearse", "--json", str(folder / "report.json"), *map(str, words)])
    out, err = capfd.readouterr()
    report = json.loads((folder / "report.json").read_text()) if code < 2 else {}
    return SimpleNamespace(code=code, out=out, err=err, **report)


def line_of(script, text):
    (line,) = (number for number, code in enumerate(script.read_text().splitlines(), 1) if text in code)
    return line
