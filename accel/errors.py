"""The errors a user can put right. Each message says what happened, why, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class AccelError(Exception):
    """The base of the errors that a user can put right. Each message gives the cause and the fix.

    A command prints the message without a traceback, and exits 2.

    Example:
        ```python
        try:
            engine.load("checkpoint")
        except accel.AccelError as error:
            print(f"Starting afresh. {error}")
        ```
    """


class BackendError(AccelError):
    """A backend is unknown, missing or unusable."""


class SettingsError(AccelError, ValueError):
    """A setting, or a combination of settings, cannot work."""


class MaskError(AccelError, ValueError):
    """A mask has the wrong shape, dtype or format."""


class DataError(AccelError):
    """An input file or batch cannot be read or is unfit for the task."""


class ModelError(AccelError, ValueError):
    """A model cannot be built, loaded or called as asked."""


class CheckpointError(AccelError):
    """A checkpoint cannot be written, or does not belong to this model."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut short or altered."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known word, or "" when none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """An optional library, or an error that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install it with: pip install 'accel-hal[{extra}]'"
        ) from None
