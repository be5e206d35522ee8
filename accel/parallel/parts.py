"""A spec held against its model: which section each parameter is in, and how each one is split."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from torch import nn

from accel.errors import ModelError, suggest
from accel.parallel.blocks import matching
from accel.parallel.spec import ModelSpec, Split
from accel.plan.shape import Parts, Section

# A block's number, an end of the pipeline, or None for what every stage holds.
Place = int | Literal["first", "last"] | None

_BY_COLUMNS: tuple[Split, ...] = ("columns", "columns-gathered", "vocabulary")
_HOW = "Pass spec=accel.ModelSpec(...)"


class ModelParts:
    """A spec that does not fit its model is refused here. One that lacks something says so in `summary`."""

    def __init__(self, model: nn.Module, spec: ModelSpec, aliases: Mapping[str, Sequence[str]]) -> None:
        self._model, self._spec, self._aliases = model, spec, aliases
        self.blocks = self._block_paths()
        self.places: dict[str, Place] = {path: number for number, path in enumerate(self.blocks)}
        self._place_ends("first_stage", spec.first_stage, "first")
        self._place_ends("last_stage", spec.last_stage, "last")
        self.position_wise = [path for one in spec.position_wise for path in self._find("position_wise", one)]

        self._cannot_split: str | None = None
        self.splits: dict[str, Split] = {}
        for pattern, split in spec.split.items():
            if split not in get_args(Split):
                known = ", ".join(map(repr, get_args(Split)))
                raise ModelError(f"The spec splits {pattern} by {split!r}, which is none of {known}.")
            for path, module in self._find("split", pattern).items():
                self._add_split(path, module, split)
        # The dimension along which tensor parallelism cuts a parameter, for those that it cuts.
        self.split_dims = {name: dim for name in aliases if (dim := self._split_dim(name)) is not None}
        per_head = [path for path, split in self.splits.items() if split == "per-head"]
        self.per_head = [name for name in aliases if any(_is_inside(name, path) for path in per_head)]

    def place_of(self, path: str) -> Place:
        """Of a module, parameter or buffer."""
        while path and path not in self.places:
            path = path.rpartition(".")[0]
        return self.places.get(path)

    def summary(self, shapes: Mapping[str, tuple[int, ...]]) -> Parts:
        """What the planner needs to know."""
        sections: dict[object, Section] = {}
        for name, aliases in self._aliases.items():
            places = set(map(self.place_of, aliases))
            key = "tied" if places == {"first", "last"} else places.pop() if len(places) == 1 else None
            before, size = sections.get(key, Section()), math.prod(shapes[name])
            split = size if name in self.split_dims else 0
            sections[key] = Section(before.parameters + size, before.split + split)
        first, last, tied, every = (sections.get(key, Section()) for key in ("first", "last", "tied", None))
        return Parts(
            tuple(sections.get(number, Section()) for number in range(len(self.blocks))),
            first_stage=first,
            last_stage=last,
            tied=tied,
            every_stage=every,
            tensor_divides=self._divided_sizes(),
            no_pipeline=self._why_no_pipeline(),
            no_tensor_parallel=self._why_no_tensor_parallel(),
        )

    def _find(self, field: str, pattern: str) -> dict[str, nn.Module]:
        if found := matching(self._model, pattern):
            return found
        paths = [path for path, _ in self._model.named_modules()]
        raise ModelError(
            f"The spec's {field} names {pattern!r}, and the {type(self._model).__name__} has no such module."
            + (suggest(pattern.replace("*", "0"), paths) or " Use the names of model.named_modules().")
        )

    def _block_paths(self) -> list[str]:
        path = self._spec.blocks
        if path is None:
            return []
        container = self._find("blocks", path).get(path)
        if not isinstance(container, (nn.ModuleList, nn.Sequential)):
            raise ModelError(
                f"The spec's blocks must name one ModuleList or Sequential, and {path!r} is none."
            )
        return list(matching(self._model, f"{path}.*".lstrip(".")))

    def _place_ends(self, field: str, patterns: Sequence[str], place: Place) -> None:
        for path in (path for pattern in patterns for path in self._find(field, pattern)):
            if other := next((one for one in self.places if _overlap(one, path)), None):
                raise ModelError(f"The spec's {field} has {path!r}, which overlaps {other!r}. Drop one.")
            self.places[path] = place

    def _add_split(self, path: str, module: nn.Module, split: Split) -> None:
        is_table = split == "vocabulary" and is_plain_table(module)
        if split == "per-head" or isinstance(module, nn.Linear) or is_table:
            self.splits[path] = split
        elif layers := _lora_layers(module, split):
            self.splits |= {f"{path}.{inner}": split for inner in layers}
        else:
            self._cannot_split = (
                f"its {path} is a {type(module).__name__}, which cannot be split by {split}. An nn.Linear "
                f"can, also under LoRA, and a plain nn.Embedding by vocabulary. {_HOW} without that layer."
            )

    def _split_dim(self, name: str) -> int | None:
        dims = {}
        for alias in self._aliases[name]:
            owner, _, attribute = alias.rpartition(".")
            split = self.splits.get(owner)
            by_rows = split in ("rows", "rows-scattered") and attribute == "weight"
            dims[alias] = 0 if split in _BY_COLUMNS else 1 if by_rows else None
        if len(set(dims.values())) > 1:
            self._cannot_split = (
                f"{' and '.join(dims)} are one tensor, which the spec splits in two ways. Split them alike."
            )
        return dims[name]

    def _divided_sizes(self) -> tuple[tuple[int, str], ...]:
        heads = self._spec.heads
        sizes = {heads: f"{heads} key and value heads"} if heads else {}
        for path, split in self.splits.items():
            layer = self._model.get_submodule(path)
            if isinstance(layer, nn.Linear) and split == "columns":
                sizes.setdefault(layer.out_features, f"{layer.out_features} outputs of {path}")
            elif isinstance(layer, nn.Linear) and split in ("rows", "rows-scattered"):
                sizes.setdefault(layer.in_features, f"{layer.in_features} inputs of {path}")
        return tuple(sizes.items())

    def _why_no_pipeline(self) -> str | None:
        if "pipeline" in self._spec.unsupported:
            return self._spec.unsupported["pipeline"]
        return None if self.blocks else f"no ModelSpec names the model's blocks. {_HOW} with blocks."

    def _why_no_tensor_parallel(self) -> str | None:
        if problem := self._spec.unsupported.get("tensor_parallel", self._cannot_split):
            return problem
        return None if self.split_dims else f"no ModelSpec says how to split the model. {_HOW} with split."


def is_plain_table(module: nn.Module) -> bool:
    """Whether it is an embedding that only looks its rows up."""
    if not isinstance(module, nn.Embedding) or type(module).forward is not nn.Embedding.forward:
        return False
    return module.max_norm is None and not module.scale_grad_by_freq


def _is_inside(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _overlap(one: str, other: str) -> bool:
    return _is_inside(one, other) or _is_inside(other, one)


def _lora_layers(module: nn.Module, split: Split) -> list[str]:
    """Of a linear layer under peft's LoRA, the parts to split: itself, and the factor on the split side."""
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or type(module) is not lora.Linear or split == "vocabulary":
        return []
    inner = {path: layer for path, layer in module.named_modules() if list(layer.parameters(recurse=False))}
    # Variants such as DoRA have further parameters, and read the whole weight.
    if not all(isinstance(layer, nn.Linear) for layer in inner.values()):
        return []
    factor = "lora_B" if split in _BY_COLUMNS else "lora_A"
    return [path for path in inner if path.partition(".")[0] in ("base_layer", factor)]
