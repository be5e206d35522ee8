"""Finds ranks whose collectives do not match, from their journals, while they wait for each other."""

from collections import defaultdict
from collections.abc import Sequence

from accel.rehearsal.findings import Finding
from accel.rehearsal.journal import Entry, Journal
from accel.rehearsal.markup import short_path

_ADVICE = "Every rank must make the same collectives in the same order: take this one out of the branch."


def find_mismatch(journals: Sequence[Journal]) -> Finding | None:
    calls: defaultdict[tuple[str, tuple[int, ...]], dict[int, list[Entry]]] = defaultdict(dict)
    ended, backend = set(), ""
    for journal in journals:
        for start in journal.all("start"):
            backend = start["backend"]
        for entry in journal.all("collective"):
            calls[entry["group"], tuple(entry["members"])].setdefault(entry["rank"], []).append(entry)
        if journal.all("finished") or journal.all("enough"):
            ranks = [entry["rank"] for entry in journal.all("collective")[:1]]
            # A process that only starts the ranks is none itself.
            is_launched_rank = not any("." in other.name for other in journals if other.all("collective"))
            ended.update(ranks or ([journal.rank] if is_launched_rank and "." not in journal.name else []))
    for (_, members), by_rank in calls.items():
        for position in range(max(map(len, by_rank.values()))):
            made = {rank: own[position] for rank, own in sorted(by_rank.items()) if position < len(own)}
            first = next(iter(made.values()))
            other = next((entry for entry in made.values() if entry["what"] != first["what"]), None)
            if other:
                # The call that the other rank never makes is the stray one.
                if first["places"] in (entry["places"] for entry in by_rank[other["rank"]]):
                    first, other = other, first
                message = f"{_call(first)}, while {_call(other).lower()}{_at(other)}. {_ADVICE}"
                return Finding.at(first["places"], backend, "differs", "collectives", message)
            if gone := [rank for rank in members if rank in ended and rank not in made]:
                message = f"{_call(first)}, which rank {gone[0]} never reaches. {_ADVICE}"
                return Finding.at(first["places"], backend, "differs", "collectives", message)
    return None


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
    message = f"{_call(waiting[0])}, while {_call(other).lower()} on another group{_at(other)}. {_ADVICE}"
    backend = journals[0].all("start")[0]["backend"]
    return Finding.at(waiting[0]["places"], backend, "differs", "collectives", message)


def _call(entry: Entry) -> str:
    return f"Rank {entry['rank']} calls {entry['what']}"


def _at(entry: Entry) -> str:
    return "".join(f" at {short_path(file)}:{line}" for file, line in entry["places"][:1])
