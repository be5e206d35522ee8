"""Which parameters a step used, and which a backward pass is about to reach.

Sharding engines give an unused parameter a gradient of zeros, and the optimizer would decay and move it. On
one process it has no gradient and stays as it is.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from accel.parallel import all_reduce, world
from accel.parallel.state import ModelState


class UsageWatch:
    def __init__(self, source: ModelState, enabled: bool) -> None:
        self._source, self._enabled = source, enabled
        self._watched: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._used: set[str] = set()

    def watch(self, names: Iterable[str], even_frozen: bool = False) -> None:
        """Watch the tensors that the model now holds under these names."""
        for name in names if self._enabled else ():
            parameter = self._source[name]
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
        names = self._source.trainable
        anywhere = all_reduce.used_on_any_rank([name in self._used for name in names])
        self.forget()
        return {name for name, used in zip(names, anywhere, strict=True) if not used}

    def reached_by(self, loss: Tensor) -> set[str]:
        """The parameters in this rank's graph."""
        leaves = {id(node.variable) for node in graph_nodes(loss) if hasattr(node, "variable")}
        return {name for name, parameter in self._watched.items() if id(parameter) in leaves}


def on_some_ranks_only(flags: list[bool]) -> list[bool]:
    counts = world.sum_over_ranks(torch.tensor(flags, dtype=torch.int32, device="cpu"))
    return [0 < count < world.size() for count in counts.tolist()]


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
