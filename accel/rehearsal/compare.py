"""Finds where a run's values first differ from a reference run's."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from accel.rehearsal.trace import PRECISIONS, Value


@dataclass(frozen=True)
class Tolerance:
    # Relative errors allowed before the first update.
    forward: float
    backward: float
    # Each update raises them by this multiple of their first value.
    growth: float
    # A gradient or an update counts as no smaller than this share of the step's largest.
    floor: float


TOLERANCES = {
    "fp32": Tolerance(3e-4, 5e-3, 10, 0.01),
    "tf32": Tolerance(1e-2, 0.1, 1, 0.1),
    "fp16": Tolerance(1e-2, 0.1, 1, 0.1),
    "bf16": Tolerance(5e-2, 0.25, 1, 0.1),
}
_BACKWARD = ("gradient", "weight gradient", "update")
# Rounding errors grow by degrees. A fault shows as a jump of this factor over the largest error so far.
_JUMP = 5
_MAX_TOLERANCE = 0.7
# A loss may be near zero by cancellation, and its relative error then means nothing.
_LOSS_FLOOR = 0.05


@dataclass(frozen=True)
class Difference:
    # The first value that differs, and its relative error, which is infinite for a new NaN.
    value: Value
    error: float
    # An input of it that only one of the runs computed, and whether that run was the reference.
    branch: Value | None
    branch_in_reference: bool


class Comparison:
    def __init__(
        self, values: Sequence[Value], reference: Sequence[Value], ignored: Collection[object] = ()
    ) -> None:
        """`ignored` holds the keys of values that the reference itself does not repeat."""
        self._values, self._reference = values, reference
        self._keys, reference_keys = _keys(values), _keys(reference)
        self._counterparts = {key: number for number, key in enumerate(reference_keys)}
        self._only_in_reference = set(reference_keys) - set(self._keys)
        self._reference_keys = reference_keys
        # Calls are paired by their order, which fails where one run makes extra ones, as in a warm-up.
        both_finished = min(values[-1].step, reference[-1].step) if values and reference else 0
        one_sided = set(self._keys).symmetric_difference(reference_keys)
        self._uneven = {
            key[:3] for key in one_sided if key[1] < both_finished and key[0] in ("call", "output")
        }
        self._largest: defaultdict[object, float] = defaultdict(float)
        for key, value in zip(reference_keys, reference, strict=True):
            self._largest[key[:2]] = max(self._largest[key[:2]], value.summary.norm)
        # For each value that has a counterpart: its error, and whether that is too large.
        self._errors: dict[int, tuple[float, bool]] = {}
        self._results = _results(values)
        # Whether the comparison ended where fp16 gradients overflowed in only one of the runs.
        self.scalers_diverged = False
        self._measure(ignored)

    @property
    def compared(self) -> int:
        return len(self._errors)

    def differing_keys(self, and_all_later: bool) -> set[object]:
        numbers = [number for number in self._errors if self._differs(number)]
        return set(self._keys[numbers[0] :] if and_all_later else (self._keys[number] for number in numbers))

    def first_difference(self, any_value: bool = False) -> Difference | None:
        """Values may differ and do no harm, as at padded positions, so only a result that differs counts.

        With `any_value`, for a script that has failed a check of its own, every value is a result.
        """
        numbers = (number for number in self._errors if any_value or number in self._results)
        result = next(filter(self._differs, numbers), None)
        if result is None:
            return None
        candidates: list[int] = []
        for number, value in enumerate(self._values[: result + 1]):
            if self._differs(number) and value.step == self._values[result].step:
                candidates.append(number)
            elif value.kind == "output" and number in self._errors:
                # Whatever differed inside has not reached the module's output.
                candidates = [earlier for earlier in candidates if earlier < value.first_inside]
        first = candidates[0]
        while earlier := [number for number in self._values[first].inputs if self._differs(number)]:
            first = min(earlier)
        return self._explain(first)

    def _explain(self, number: int) -> Difference:
        value, counterpart = self._values[number], self._reference[self._counterparts[self._keys[number]]]
        own = [self._values[n] for n in value.inputs if self._keys[n] not in self._counterparts]
        theirs = [
            self._reference[n]
            for n in counterpart.inputs
            if self._reference_keys[n] in self._only_in_reference
        ]
        branch = next((each for each in own + theirs if each.kind == "call"), None)
        return Difference(value, self._errors[number][0], branch, branch is not None and branch not in own)

    def _differs(self, number: int) -> bool:
        return self._errors.get(number, (0, False))[1]

    def _measure(self, ignored: Collection[object]) -> None:
        worst = 0.0
        for number, (key, value) in enumerate(zip(self._keys, self._values, strict=True)):
            if key not in self._counterparts or key in ignored:
                continue
            other = self._reference[self._counterparts[key]]
            precisions = {value.precision, other.precision}
            if value.kind in (*_BACKWARD, "loss") and "fp16" in precisions:
                if value.kind != "loss" and bool(value.summary.extreme) != bool(other.summary.extreme):
                    self.scalers_diverged = True
                    return
                # Only one of the runs scales its loss, or both have overflowed.
                if (len(precisions) > 1 and value.kind != "update") or (
                    value.summary.extreme and other.summary.extreme
                ):
                    continue
            # A backend may drop the padding inside a model, which changes the inner shapes.
            is_inner = value.kind == "gradient" or (value.kind == "output" and value.depth)
            if is_inner and value.summary.shape != other.summary.shape:
                continue
            tolerance = TOLERANCES[max(precisions, key=PRECISIONS.index)]
            allowed = tolerance.backward if value.kind in _BACKWARD else tolerance.forward
            allowed = min(max(allowed * (1 + tolerance.growth * value.step), _JUMP * worst), _MAX_TOLERANCE)
            floor = tolerance.floor * self._largest[key[:2]] if value.kind in _BACKWARD else 0.0
            floor = _LOSS_FLOOR if value.kind == "loss" else floor
            error = _error(value, other, floor)
            if error > allowed and key[:3] in self._uneven:
                continue
            self._errors[number] = error, error > allowed
            if number in self._results and error <= allowed:
                worst = max(worst, error)


def first_untrained(values: Sequence[Value], reference: Sequence[Value]) -> Value | None:
    """The gradient of a weight that only the reference updates, where both runs update the others."""
    own, theirs = (
        {each.identity for each in trace if each.kind == "update"} for trace in (values, reference)
    )
    missing = theirs - own if own and own < theirs else set()
    first_step = (each for each in reference if each.kind == "weight gradient" and not each.step)
    return next((each for each in first_step if each.identity in missing), None)


def _error(value: Value, other: Value, floor: float) -> float:
    mine, theirs = value.summary, other.summary
    if math.prod(mine.shape) != math.prod(theirs.shape) or mine.extreme != theirs.extreme:
        return math.inf
    return max(0.0, mine.distance(theirs)) / (max(mine.norm, theirs.norm, floor) or 1.0)


def _keys(values: Sequence[Value]) -> list[tuple[str, int, str, int]]:
    seen: Counter[tuple[str, int, str]] = Counter()
    keys = []
    for value in values:
        key = value.kind, value.step, value.identity
        keys.append((*key, seen[key]))
        seen[key] += 1
    return keys


def _results(values: Sequence[Value]) -> set[int]:
    """The numbers of the losses, gradients, updates and predictions; of all values, if there are none."""
    trains = any(value.kind == "weight gradient" for value in values)

    def is_result(value: Value) -> bool:
        if value.kind == "output":
            return not value.depth and not (trains and value.trained)
        return value.kind != "call" and not (trains and value.kind == "gradient")

    return {number for number, value in enumerate(values) if is_result(value)} or set(range(len(values)))
