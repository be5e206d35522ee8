"""One thing that a rehearsal has found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

# Worst first, each with its heading in a report.
KINDS = {
    "breaks": "Breaks",
    "differs": "Computes differently",
    "warning": "Runs, but not as written",
    "slow": "Will be slow",
    "not-simulated": "Not simulated",
}
FAILING_KINDS = ("breaks", "differs")
# The rule that a script breaks by starting CUDA on another card.
CUDA_RULE = "cuda"


@dataclass(frozen=True)
class Finding:
    backend: str
    kind: str
    # The user's innermost line. None where no code of theirs was running.
    file: str | None
    line: int | None
    message: str
    # A short fixed name for the cause, such as "host-tensor".
    rule: str = ""
    count: int = 1
    # The line of a library that the user's line led to, as "file:line".
    within: str | None = None

    def identity(self) -> "Finding":
        """The same for repeats. The message of a break may differ by a shape or a rank."""
        return replace(self, count=1, message="" if self.kind == "breaks" else self.message)

    @classmethod
    def at(
        cls, places: Sequence[Sequence[Any]], backend: str, kind: str, rule: str, message: str
    ) -> "Finding":
        """`places` are files and lines, as `accel.simulators.callers.callers` gives them."""
        file, line = places[0] if places else (None, None)
        within = "{}:{}".format(*places[1]) if places[1:] else None
        return cls(backend, kind, file, line, message, rule, within=within)
