"""Finds ranks whose collectives do not match, from their journals, while they wait for each other."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from accel.rehearsal.findings import Finding
from accel.rehearsal.journal import Entry, Journal
from accel.rehearsal.markup import short_path

_ADVICE = "Every rank must make the same collectives, in the same order and with the same sizes."


def find_mismatch(journals: Sequence[Journal]) -> Finding | None:
    finished = _ranks_with(journals, "finished")
    for members, by_rank, made in _rounds(journals):
        first, message = next(iter(made.values())), None
        if other := next((entry for entry in made.values() if entry["what"] != first["what"]), None):
            # The call that the other rank never makes is the stray one.
            if first["places"] in (entry["places"] for entry in by_rank[other["rank"]]):
                first, other = other, first
            message = f"{_call(first)}, while {_call(other).lower()}{_at(other)}."
        elif gone := sorted(finished & members - made.keys()):
            message = f"{_call(first)}, which rank {gone[0]} never reaches."
        if message:
            return _finding(journals, first, message)
    return None


def is_held_up(journals: Sequence[Journal]) -> bool:
    """Whether a rank waits for one that the step limit has stopped."""
    stopped = _ranks_with(journals, "enough")
    return bool(stopped) and any(stopped & members - made.keys() for members, _, made in _rounds(journals))


def _rounds(
    journals: Sequence[Journal],
) -> Iterator[tuple[set[int], dict[int, list[Entry]], dict[int, Entry]]]:
    """For each group's nth collective: its members, all their calls, and the nth of those that made one."""
    calls: defaultdict[tuple[str, tuple[int, ...]], dict[int, list[Entry]]] = defaultdict(dict)
    for entry in (entry for journal in journals for entry in journal.all("collective")):
        calls[entry["group"], tuple(entry["members"])].setdefault(entry["rank"], []).append(entry)
    for (_, members), by_rank in calls.items():
        for position in range(max(map(len, by_rank.values()))):
            made = {rank: own[position] for rank, own in sorted(by_rank.items()) if position < len(own)}
            yield set(members), by_rank, made


def _ranks_with(journals: Sequence[Journal], entry_type: str) -> set[int]:
    # Where the script starts its own ranks, the launched process is none.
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
