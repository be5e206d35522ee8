"""Hooks into Python's imports: acting once a module has loaded, and finding packages in accel's cache."""

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `action` as soon as the module `name` has run, and `before` when something first looks for it."""

    def __init__(self, name: str, action: Callable[[], object], before: Callable[[], object] | None = None):
        self.name, self._action, self._before = name, action, before
        self._searching = False
        if name in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, self)

    @property
    def is_loading(self) -> bool:
        return self in sys.meta_path and self.name in sys.modules

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            if self._before:
                self._before()
            found = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, found), None)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_then_act(module: ModuleType) -> None:
            run(module)
            if self in sys.meta_path:
                self.cancel()
                self._action()

        spec.loader.exec_module = run_then_act  # type: ignore[method-assign]
        return spec


class CachedPackages:
    """Makes these packages of a folder importable in this process, ahead of any installed ones.

    `sys.path` would reach child processes too, and those may run on another backend.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder, self._names = str(folder), frozenset(names)
        # After the hooks above, which ask the other finders in turn.
        hooks = [index for index, finder in enumerate(sys.meta_path) if isinstance(finder, AfterImport)]
        sys.meta_path.insert(max(hooks, default=-1) + 1, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folder]) if name in self._names else None

    def find_distributions(self, context: Any) -> Iterable[Any]:
        """For `importlib.metadata`, which libraries ask for versions."""
        if context.path is not sys.path:
            return ()
        found = PathFinder.find_distributions(type(context)(name=context.name, path=[self._folder]))
        return [each for each in found if each.metadata["Name"].replace("-", "_") in self._names]
