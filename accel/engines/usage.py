"""Which parameters a step used.

Sharding engines give an unused parameter a gradient of zeros, and the optimizer would decay and move it. On
one process it has no gradient and stays as it is.
"""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from torch import Tensor

from accel.engines import all_reduce
from accel.engines.source import Source


class UsageWatch:
    def __init__(self, source: Source, enabled: bool) -> None:
        self._source, self._enabled = source, enabled
        self._watched: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._used: set[str] = set()

    def watch(self, names: Iterable[str]) -> None:
        """Watch the tensors that the model now holds under these names."""
        for name in names if self._enabled else ():
            parameter = self._source[name]
            if parameter.requires_grad and self._watched.get(name) is not parameter:
                self._watched[name] = parameter
                parameter.register_hook(lambda _, name=name: self._used.add(name))

    def take_unused(self) -> set[str]:
        """The parameters that no rank has used since the last call. Collective."""
        if not self._enabled:
            return set()
        names = self._source.trainable
        anywhere = all_reduce.used_on_any_rank([name in self._used for name in names])
        self._used.clear()
        return {name for name, used in zip(names, anywhere, strict=True) if not used}
