"""How far each of an engine's loaders has read, which checkpoints keep."""

import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.data.randomness import get_host_state, same_host_state, set_host_state


@dataclass(frozen=True)
class Place:
    """This rank among the data-parallel ones."""

    ranks: int
    rank: int
    # Each data-parallel rank's value, in order. Collective.
    exchange: Callable[[Any], list[Any]]


@dataclass
class Cursor:
    """The place in a `DataLoader` or a stream, whose order accel does not choose."""

    epoch: int = -1
    # Batches handed out in this epoch; 0 once it has ended.
    done: int = 0
    # A checksum of the last of them, which shows whether a resumed loader has the same order.
    checksum: int = 0
    # The random state in which the sampler began the epoch.
    start: Any = None
    # Whether the sampler draws from the host's global generators.
    uses_host_state: bool = False
    # The states of the loader's own generators in a checkpoint, until the loader takes them.
    saved_generators: list[torch.Tensor] = field(default_factory=list)
    resumes: bool = False
    generators: list[torch.Generator] = field(default_factory=list)
    # The `DataLoader` that is reading here, or that has yet to start.
    reader: Callable[[], Any] = lambda: None

    def begin_epoch(self, place: Place) -> None:
        """Take the first rank's random state. Collective."""
        self.start = place.exchange((get_host_state(), [one.get_state() for one in self.generators]))[0]

    def rewind_generators(self) -> None:
        for generator, state in zip(self.generators, self.start[1], strict=False):
            generator.set_state(state)

    def state(self) -> dict[str, Any]:
        kept = {
            name: getattr(self, name) for name in ("epoch", "done", "checksum", "start", "uses_host_state")
        }
        generators = self.saved_generators or [generator.get_state() for generator in self.generators]
        return {**kept, "saved_generators": generators}


class _Slots:
    """Numbers datasets in order of first use."""

    def __init__(self) -> None:
        self.known: list[tuple[Callable[[], Any], object]] = []

    def of(self, dataset: Any, kind: object = None, taken: Container[int] = ()) -> int:
        for slot, (reference, known_kind) in enumerate(self.known):
            if reference() is dataset and known_kind == kind and slot not in taken:
                return slot
        try:
            self.known.append((weakref.ref(dataset), kind))
        except TypeError:  # Lists take no weak reference.
            self.known.append((lambda: dataset, kind))
        return len(self.known) - 1


class Positions:
    """A place belongs to its dataset, so that a script may make a new loader for each epoch."""

    def __init__(self) -> None:
        # The samples handed out of each dataset that accel shuffles.
        self.rows: list[int] = []
        self.cursors: list[Cursor] = []
        # The engine counts its forward passes here, so that a loader can tell what it was used for.
        self.training_passes = self.evaluation_passes = 0
        self._shuffled, self._ordered = _Slots(), _Slots()

    def slot_of(self, dataset: Any) -> int:
        slot = self._shuffled.of(dataset)
        self.rows += [0] * (slot + 1 - len(self.rows))
        return slot

    def cursor_of(self, dataset: Any, kind: object, loader: Any) -> Cursor:
        """Two loaders that are in use together, such as over two parts of one dataset, get one each."""
        taken = [slot for slot, cursor in enumerate(self.cursors) if cursor.reader() not in (None, loader)]
        slot = self._ordered.of(dataset, kind, taken)
        self.cursors += [Cursor() for _ in range(slot + 1 - len(self.cursors))]
        self.cursors[slot].reader = weakref.ref(loader)
        return self.cursors[slot]

    def state(self, place: Place) -> dict[str, Any]:
        """What a checkpoint needs besides `rows`. Collective."""
        state: dict[str, Any] = {"cursors": [cursor.state() for cursor in self.cursors]}
        if any(cursor.uses_host_state for cursor in self.cursors):
            first, *others = place.exchange(get_host_state())
            state |= {"host": first, "on_all_ranks": all(same_host_state(first, own) for own in others)}
        return state

    def restore(self, rows: list[int], state: dict[str, Any], place: Place) -> None:
        self.rows[:] = rows + [0] * (len(self._shuffled.known) - len(rows))
        saved = state.get("cursors", [])
        self.cursors += [Cursor() for _ in range(len(saved) - len(self.cursors))]
        for slot, cursor in enumerate(self.cursors):
            values = saved[slot] if slot < len(saved) else {}
            restored = Cursor(**values, resumes=True, generators=cursor.generators, reader=cursor.reader)
            vars(cursor).update(vars(restored))
        # The order of later epochs is drawn from the first rank's generators.
        if "host" in state and (place.rank == 0 or state["on_all_ranks"]):
            set_host_state(state["host"])
