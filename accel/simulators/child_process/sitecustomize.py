"""Python runs this as it starts, in the processes that a script starts under a simulator."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _import_accel() -> None:
    """Importing it is what loads the simulator. A child may also be another Python, which lacks torch."""
    if sys.version_info < (3, 10) or PathFinder.find_spec("torch") is None:
        return
    sys.path.insert(0, str(Path(__file__).parents[3]))
    try:
        import_module("accel.simulators.startup").stay_quiet_at_exit()
    finally:
        del sys.path[0]


def _run_the_hidden_one() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


_import_accel()
_run_the_hidden_one()
