"""Finding the modules that a spec names, and a model's repeated blocks."""

import re
from collections import Counter

from torch import nn

from accel.parallel.spec import ModelSpec


def matching(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The modules whose names fit the pattern, in which `*` stands for one part of a name."""
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if expression.fullmatch(path)}


def find_blocks(model: nn.Module, spec: ModelSpec | None = None) -> list[nn.Module]:
    """The outermost repeated modules that hold parameters: the spec's, a list's, and a sequence's repeats."""
    declared = model.get_submodule(spec.blocks) if spec and spec.blocks is not None else None
    return list(dict.fromkeys(_blocks_under(model, declared)))


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _blocks_under(module: nn.Module, declared: nn.Module | None) -> list[nn.Module]:
    children = [child for child in module.children() if has_parameters(child)]
    kinds = Counter(map(type, children))
    blocks: list[nn.Module] = []
    for child in children:
        repeats = (
            module is declared
            or isinstance(module, nn.ModuleList)
            or (isinstance(module, nn.Sequential) and kinds[type(child)] > 1)
        )
        is_called = type(child).forward is not nn.Module.forward
        blocks += [child] if repeats and is_called else _blocks_under(child, declared)
    return blocks
