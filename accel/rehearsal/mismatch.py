"""Finds ranks whose collectives do not match, from their journals, while they wait for each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from accel.rehearsal.findings import Finding
from accel.rehearsal.journal import Entry, Journal
from accel.rehearsal.markup import short_path

_ADVICE = "Every rank must make the same collectives, in the same order and with the same sizes."


@dataclass
class _Group:
    members: set[int]
    calls: dict[int, list[Entry]] = field(default_factory=dict)  # by rank
    # How many collectives every member has made alike. They are not looked at again.
    matched: int = 0

    def open_rounds(self) -> Iterator[dict[int, Entry]]:
        """For each collective that is not yet matched, the call of each rank that has made it."""
        for position in range(self.matched, max(map(len, self.calls.values()))):
            made = {rank: own[position] for rank, own in sorted(self.calls.items()) if position < len(own)}
            is_matched = made.keys() == self.members and len({call["what"] for call in made.values()}) == 1
            if is_matched and position == self.matched:
                self.matched += 1
            else:
                yield made


class CollectiveMatcher:
    """Is asked again and again while one run's journals grow, and reads each entry once."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, tuple[int, ...]], _Group] = {}
        self._read: Counter[str] = Counter()  # by journal

    def find_mismatch(self, journals: Sequence[Journal]) -> Finding | None:
        finished = _ranks_with(journals, "finished")
        for group, made in self._open_rounds(journals):
            first, message = next(iter(made.values())), None
            if other := next((entry for entry in made.values() if entry["what"] != first["what"]), None):
                # Blame the line that the other rank never runs.
                if first["places"] in (entry["places"] for entry in group.calls[other["rank"]]):
                    first, other = other, first
                message = f"{_call(first)}, while {_call(other).lower()}{_at(other)}."
            elif gone := sorted(finished & group.members - made.keys()):
                message = f"{_call(first)}, which rank {gone[0]} never reaches."
            if message:
                return _finding(journals, first, message)
        return None

    def waits_for_stopped_rank(self, journals: Sequence[Journal]) -> bool:
        """Whether a rank waits for one that the step limit has stopped."""
        stopped = _ranks_with(journals, "step limit")
        return any(stopped & group.members - made.keys() for group, made in self._open_rounds(journals))

    def _open_rounds(self, journals: Sequence[Journal]) -> Iterator[tuple[_Group, dict[int, Entry]]]:
        for journal in journals:
            for entry in journal.all("collective")[self._read[journal.name] :]:
                key = entry["group"], tuple(entry["members"])
                group = self._groups.setdefault(key, _Group(set(entry["members"])))
                group.calls.setdefault(entry["rank"], []).append(entry)
                self._read[journal.name] += 1
        return ((group, made) for group in self._groups.values() for made in group.open_rounds())


def _ranks_with(journals: Sequence[Journal], entry_type: str) -> set[int]:
    # If the script spawns its own ranks, the process that accel launched is not one of them.
    spawns = any("." in journal.name for journal in journals if journal.all("collective"))
    ranks = set()
    for journal in (journal for journal in journals if journal.all(entry_type)):
        if entry := journal.last("collective"):
            ranks.add(entry["rank"])
        elif not spawns and "." not in journal.name:
            ranks.add(journal.rank)
    return ranks


def find_deadlock(journals: Sequence[Journal]) -> Finding | None:
    """After the time limit: ranks that all wait, each in a collective of another group."""
    waiting = []
    for journal in journals:
        last, stopped = journal.last("collective"), journal.last("out of time")
        if last and stopped and stopped["places"] == last["places"] and stopped["idle"]:
            waiting.append(last)
    if len(waiting) < 2 or len({entry["group"] for entry in waiting}) < 2:
        return None
    other = next(entry for entry in waiting if entry["group"] != waiting[0]["group"])
    message = f"{_call(waiting[0])}, while {_call(other).lower()} on another group{_at(other)}."
    return _finding(journals, waiting[0], message)


def _finding(journals: Sequence[Journal], entry: Entry, message: str) -> Finding:
    backend = next(start["backend"] for journal in journals for start in journal.all("start"))
    return Finding.at(entry["places"], backend, "differs", "collectives", f"{message} {_ADVICE}")


def _call(entry: Entry) -> str:
    return f"Rank {entry['rank']} calls {entry['what']}"


def _at(entry: Entry) -> str:
    return "".join(f" at {short_path(file)}:{line}" for file, line in entry["places"][:1])
