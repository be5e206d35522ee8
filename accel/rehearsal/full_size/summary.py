"""From a ledger to plain data: the peak with what holds it, one step's memory, and its work."""

from bisect import bisect_left, bisect_right
from collections import Counter
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from accel.rehearsal.full_size.kinds import KINDS
from accel.rehearsal.full_size.ledger import Block, Ledger, Step
from accel.simulators.callers import Place

_POINTS = 240
_HOLDERS = 30
_KIND_OF_ROLE = {"gathered": "communication", "recomputed": "activations"}
# In a ring of n ranks, a rank sends this many times (n - 1) / n of a collective's bytes.
_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "scatter": 1}
_SENT_WHOLE = ("broadcast", "send")


class Summary:
    def __init__(self, ledger: Ledger) -> None:
        # Copies, because at the time limit the script is still running.
        self._steps, self._phases, self._changes = ledger.steps[:], ledger.phases[:], ledger.changes[:]
        self._totals = list(accumulate(change for _, change in self._changes))
        self._phase_starts = [start for start, _ in self._phases]
        self._backwards = [start for start, phase in self._phases if phase == "backward"]
        self._kind = cache(self._find_kind)

    def to_json(self, allocators_peak: int) -> dict[str, Any]:
        """`allocators_peak` includes the allocator's rounding, which counts as "other"."""
        work = _work(self._steps[max(0, len(self._steps) - 2)])
        if not self._totals:
            return {"peak": None, "series": [], "largest": {}, **work}
        number, start, end = self._fullest_step()
        moment = max(range(start, end), key=self._totals.__getitem__)
        series, largest = self._series(start, end)
        peak = {
            "bytes": max(allocators_peak, self._totals[moment]),
            "step": number + 1,
            "phase": self._phase_at(moment),
            **self._held_at(moment),
        }
        peak["parts"]["other"] += peak["bytes"] - self._totals[moment]
        return {"peak": peak, "series": series, "largest": largest, **work}

    def _fullest_step(self) -> tuple[int, int, int]:
        """The step with the peak. On a tie, the last complete one, because the first includes the set-up."""
        starts = [step.start for step in self._steps]
        spans = [
            (n, *span) for n, span in enumerate(zip(starts, [*starts[1:], len(self._totals)], strict=True))
        ]
        top = max(self._totals)
        full = [span for span in spans if max(self._totals[span[1] : span[2]], default=0) >= 0.999 * top]
        return max(full, key=lambda span: (span is not spans[-1], span[0]))

    def _phase_at(self, moment: int) -> str:
        return self._phases[bisect_right(self._phase_starts, moment) - 1][1]

    def _find_kind(self, block: Block) -> str:
        if block.role not in (None, "communicated"):
            return _KIND_OF_ROLE.get(block.role, block.role)
        freed = len(self._changes) + 1 if block.freed is None else block.freed
        # The backward passes that began while it lived.
        first, last = bisect_right(self._backwards, block.allocated), bisect_right(self._backwards, freed)
        if block.role:
            # Tensor parallelism saves what it has reduced or gathered.
            is_saved = last > first and block.freed is not None and self._phase_at(freed) == "backward"
            return (
                "activations"
                if is_saved and self._phase_at(block.allocated) == "forward"
                else "communication"
            )
        if block.freed is None and (not self._backwards or (not first and len(self._steps) > 1)):
            return "other"
        return "activations" if last > first else "temporaries"

    def _held_at(self, moment: int) -> dict[str, Any]:
        sizes: Counter[Block] = Counter()
        for block, change in self._changes[: moment + 1]:
            sizes[block] += change
        parts = dict.fromkeys(KINDS, 0)
        lines: Counter[tuple[str, tuple[Place, ...]]] = Counter()
        tensors: Counter[tuple[str, tuple[Place, ...]]] = Counter()
        for block, size in (+sizes).items():
            parts[self._kind(block)] += size
            lines[self._kind(block), block.places] += size
            tensors[self._kind(block), block.places] += 1
        holders = [
            {
                "kind": kind,
                "bytes": size,
                "tensors": tensors[kind, places],
                "file": places[0].file if places else None,
                "line": places[0].line if places else None,
                "within": "{}:{}".format(*places[1]) if places[1:] else None,
            }
            for rank, ((kind, places), size) in enumerate(lines.most_common())
            if rank < _HOLDERS or size == max(other for key, other in lines.items() if key[0] == kind)
        ]
        return {"parts": parts, "holders": holders}

    def _series(self, start: int, end: int) -> tuple[list[dict[str, Any]], dict[str, int]]:
        """The fullest moment of each equal stretch of the step, and each kind at its largest."""
        count = min(_POINTS, end - start)
        edges = [start + (end - start) * number // count for number in range(count + 1)]
        moments = [max(range(*edge), key=self._totals.__getitem__) for edge in pairwise(edges)]
        parts, largest, series = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0), []
        for moment, (block, change) in enumerate(self._changes[:end]):
            kind = self._kind(block)
            parts[kind] += change
            if moment == start:
                largest = parts.copy()
            largest[kind] = max(largest[kind], parts[kind])
            if start <= moment <= moments[-1] and moments[bisect_left(moments, moment)] == moment:
                series.append({"phase": self._phase_at(moment), "bytes": self._totals[moment], **parts})
        return series, largest


def _work(step: Step) -> dict[str, Any]:
    collectives = [
        {
            "kind": kind,
            "ranks": ranks,
            "calls": step.calls[kind, ranks],
            "bytes": size,
            "sent": _sent(kind, ranks, size),
        }
        for (kind, ranks), size in step.sizes.most_common()
    ]
    return {"flops": step.flops, "collectives": collectives}


def _sent(kind: str, ranks: int, size: int) -> int:
    if kind in _SENT_WHOLE:
        return size * (ranks > 1)
    return size * _PASSES.get(kind, 0) * (ranks - 1) // ranks
