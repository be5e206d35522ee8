"""What the builders of accel's families and of Transformers' classes share."""

from __future__ import annotations

import copy
import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor, nn

from accel.backends.deepspeed import whole_shape
from accel.backends.ranks import current_ranks
from accel.checkpoint import Checkpoint
from accel.checkpoint.region import Region
from accel.errors import ModelError
from accel.models import lora
from accel.models.weights import CheckpointWeights, Weights, seed_for
from accel.parallel import inferred
from accel.parallel.spec import ModelSpec

if TYPE_CHECKING:
    from typing_extensions import Self

    from accel.models.auto.config import TransformersConfig
    from accel.models.config import ModelConfig

Config = TypeVar("Config", "ModelConfig", "TransformersConfig")
Model = TypeVar("Model", bound=nn.Module)


class BaseBuilder(ABC, Generic[Config, Model]):
    """Call it for the whole model, or give it to `accel.prepare`, whose ranks each make their own part.

    Each weight comes from the first source that has it, and otherwise from the seed and its name.
    """

    def __init__(self, config: Config, sources: Sequence[Weights] = ()) -> None:
        self.config: Config = config
        self.sources = tuple(sources)
        self._shapes: dict[str, torch.Size] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        # A tied weight goes by the first of its names.
        self._first_names: dict[str, str] = {}
        self._has_warned = False

    @abstractmethod
    def _lay_out(self) -> Model:
        """The model with its parameters on the meta device."""

    @abstractmethod
    def _initial(self, name: str, shape: torch.Size) -> Tensor:
        """A whole parameter that no source has."""

    @abstractmethod
    def _open_folder(self, name: str) -> Weights:
        """The weights of a Hugging Face folder or name."""

    @abstractmethod
    def _fresh_heads(self, unstored: list[str]) -> str | None:
        """Words for the weights among these that a user would expect to be stored."""

    def __call__(self) -> Model:
        """The whole model on the host; under `torch.device("meta")`, its skeleton."""
        model = self.skeleton()
        if not torch.empty(0).is_meta:
            real = {
                empty: nn.Parameter(self.weight(name), empty.requires_grad)
                for name, empty in model.named_parameters()
            }
            for module in model.modules():
                for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                    setattr(module, name, real[empty])
        return model

    def skeleton(self) -> Model:
        """The model with its parameters on the meta device, and its buffers real."""
        if self.config.lora:
            lora.load_peft()  # Not under the meta device, where its imports' tensors would have no values.
        model = self._lay_out()
        # Noted now, so that `part` builds no module: an engine may call it where modules get partitioned.
        first_names: dict[int, str] = {}
        for alias, parameter in model.named_parameters(remove_duplicate=False):
            name = self._first_names[alias] = first_names.setdefault(id(parameter), alias)
            self._shapes[name] = torch.Size(whole_shape(parameter) or parameter.shape)
            self._dtypes[name] = torch.float32 if parameter.is_floating_point() else parameter.dtype
        return model

    def spec_of(self, skeleton: nn.Module) -> ModelSpec:
        return inferred.spec_of(skeleton)

    def with_seed(self, seed: int) -> Self:
        """The same builder with this seed, unless it was given its own."""
        return self if self.config.seed is not None else self._with(self.sources, seed=seed)

    def without_weights(self) -> Self:
        """A builder of the same structure that opens and downloads no weights, for planning."""
        return self._with(())

    def with_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """The model as a checkpoint holds it. The frozen weights that it left out come from their origins."""
        here = str(Path(checkpoint.path).resolve())
        builder: Self = self._with([CheckpointWeights(checkpoint)], origins=(here,))
        skeleton, missing = builder.skeleton(), builder.unstored()
        if lost := [name for name in missing if skeleton.get_parameter(name).requires_grad]:
            raise ModelError(
                f"{here} has no {lost[0]}, so it is not a checkpoint of this model ({self.config})."
            )
        if not missing:
            return builder
        # The checkpoint is not an origin: a run that starts from it trains, and so stores, all that it holds.
        return self._with([*builder.sources, *map(self._reopen, self.config.origins)])

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """Of every parameter, a tied one under its first name only."""
        if not self._shapes:
            self.skeleton()
        return self._shapes

    def unstored(self) -> list[str]:
        """The parameters that no source has."""
        return [name for name in self.shapes if self._source_of(name) is None]

    def weight(self, name: str) -> Tensor:
        """One whole parameter, in fp32 on the host."""
        shape = self.shapes[self._first_name(name)]
        return self.part(name, Region(0, shape.numel())).view(shape)

    def part(self, name: str, region: Region) -> Tensor:
        """The flat fp32 values of one region of a parameter. Of a stored one, only that region is read."""
        name = self._first_name(name)
        shape = self.shapes[name]
        self._warn_of_fresh_heads()
        with torch.device("cpu"):
            if (stored := self._read(name, shape, region, self._dtypes[name])) is not None:
                return stored
            if lora.is_adapter(name):
                generator = torch.Generator("cpu").manual_seed(seed_for(self.config.seed, name))
                whole = lora.initial_adapter(name, shape, generator)
            else:
                whole = self._initial(lora.base_name(name), shape)
            # A copy, since a view would keep the whole tensor alive.
            return region.cut(whole).to(self._dtypes[name], copy=region != Region(0, shape.numel()))

    def frozen_digest(self) -> str | None:
        """Of the stored weights that a soft prompt or LoRA needs, and that its checkpoints leave out."""
        if not self.config.is_partly_frozen:
            return None
        digest, unstored = hashlib.sha256(), self.unstored()
        for name, parameter in self.skeleton().named_parameters():
            if not parameter.requires_grad and name not in unstored:
                digest.update(self.weight(name).flatten().numpy().data)
        return digest.hexdigest()

    def _with(self, sources: Sequence[Weights], **changes: int | tuple[str, ...]) -> Self:
        """A copy with other sources. The `changes` to its config must leave the structure as it is."""
        other = copy.copy(self)
        other.config, other.sources = replace(self.config, **changes), tuple(sources)  # type: ignore[arg-type]
        return other

    def _first_name(self, name: str) -> str:
        if name not in self.shapes and name not in self._first_names:
            raise ModelError(f"The model has no parameter {name!r}.")
        return self._first_names[name]

    def _source_of(self, name: str) -> Weights | None:
        return next((source for source in self.sources if self._stored_name(source, name)), None)

    def _stored_name(self, source: Weights, name: str) -> str | None:
        """Adapters change the names of the layers that they surround, and a source may use either name."""
        return next(filter(source.provides, (lora.base_name(name), name)), None)

    def _read(self, name: str, shape: torch.Size, region: Region, dtype: torch.dtype) -> Tensor | None:
        for source in self.sources:
            if stored := self._stored_name(source, name):
                if list(source.shape(stored)) != list(shape):
                    raise ModelError(
                        f"The stored {name} has shape {list(source.shape(stored))}, and this model needs "
                        f"{list(shape)}. The weights belong to a model of other sizes: restore the config "
                        "they were saved with."
                    )
                return source.part(stored, region, dtype).to(dtype).contiguous()
        return None

    def _reopen(self, origin: str) -> Weights:
        if Path(origin).is_absolute() and not Path(origin).is_dir():
            raise ModelError(
                f"This soft prompt or adapter was trained on the model in {origin}, which is gone. "
                "Put it back."
            )
        if Path(origin, "manifest.json").is_file():
            return CheckpointWeights(Checkpoint(origin))
        return self._open_folder(origin)

    def _warn_of_fresh_heads(self) -> None:
        """At the first weight and no sooner, since finding them downloads the stored weights."""
        if self._has_warned or not self.sources:
            return
        fresh = self._fresh_heads([name for name in self.unstored() if not lora.is_adapter(name)])
        self._has_warned = True
        if fresh and current_ranks().rank == 0:
            warnings.warn(
                f"{self.config.origins[0]} has no {fresh}, so those weights are freshly initialised. "
                "Train the model before relying on its outputs.",
                stacklevel=2,
            )
