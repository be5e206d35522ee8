"""Which parameters a step used, and which a backward pass is about to reach.

Sharding engines give an unused parameter a gradient of zeros, and the optimizer would decay and move it. On
one process it has no gradient and stays as it is.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from accel.parallel.peers import Peers
from accel.parallel.state import ModelState


class UsageWatch:
    def __init__(self, state: ModelState, enabled: bool, peers: Peers) -> None:
        self._state, self._enabled, self._peers = state, enabled, peers
        self._watched: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._used: set[str] = set()

    def watch(self, names: Iterable[str], even_frozen: bool = False) -> None:
        """Watch the tensors that the model now holds under these names."""
        for name in names if self._enabled else ():
            parameter = self._state[name]
            trains = parameter.requires_grad
            if (trains or even_frozen) and self._watched.get(name) is not parameter:
                # torch takes a hook only for a tensor that requires a gradient.
                self._watched[name] = parameter.requires_grad_()
                # Older releases of torch lose a `register_hook` once a recomputation has saved the weight.
                parameter.register_post_accumulate_grad_hook(lambda _, name=name: self._note(name))
                parameter.requires_grad = trains

    def _note(self, name: str) -> None:
        # It takes no gradient during another engine's backward pass.
        if self._watched[name].requires_grad:
            self._used.add(name)

    def forget(self) -> None:
        self._used.clear()

    def take_unused(self) -> set[str]:
        """The parameters that no rank has used since the last call. Collective."""
        if not self._enabled:
            return set()
        names = self._state.trainable
        anywhere = self._peers.count([name in self._used for name in names])
        self.forget()
        return {name for name, used in zip(names, anywhere, strict=True) if not used}

    def reached_by(self, loss: Tensor) -> set[str]:
        """The parameters in this rank's graph."""
        leaves = set(map(id, graph_leaves(loss)))
        return {name for name, parameter in self._watched.items() if id(parameter) in leaves}

    def on_some_ranks_only(self, flags: list[bool]) -> list[bool]:
        """Collective."""
        return [0 < count < len(self._peers) for count in self._peers.count(flags)]


def graph_leaves(output: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `output` would give a gradient."""
    return [node.variable for node in graph_nodes(output) if hasattr(node, "variable")]


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
