"""A model's parameters and buffers by name, and the source of their first values."""

import math
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from accel.backends import deepspeed
from accel.backends.base import Accelerator
from accel.checkpoint.region import Region
from accel.data.randomness import derive_seed
from accel.errors import ModelError
from accel.parallel import scratch_files, world
from accel.parallel.dtensors import local_tensor
from accel.parallel.inferred import spec_of
from accel.parallel.parts import ModelParts
from accel.parallel.precision import as_fp32
from accel.parallel.spec import Builder, HasSpec, ModelSpec
from accel.plan.settings import Settings
from accel.plan.shape import ModelShape
from accel.precision import half_dtype

Model = nn.Module | Builder | Callable[[], nn.Module]


class ModelState:
    """A tied parameter goes by the first of its names. Under a pipeline, a rank holds only some."""

    def __init__(
        self,
        given: Model,
        seed: int = 0,
        hw: Accelerator | None = None,
        may_shard: bool = False,
        spec: ModelSpec | None = None,
    ) -> None:
        """With `may_shard`, a function builds its model through scratch files."""
        if spec is not None and not isinstance(spec, ModelSpec):
            raise ModelError(f"spec takes an accel.ModelSpec, not a {type(spec).__name__}.")
        self._seed = seed
        self._builder = given.with_seed(seed) if isinstance(given, Builder) else None
        if self._builder:
            self.model = self._builder.skeleton()
        else:
            self.model = given if isinstance(given, nn.Module) else _build(given, seed, hw, may_shard)
        # Whether the script wrote the spec, so that nothing has yet shown it to be right.
        self.spec_is_untried = spec is not None or (self._builder is None and isinstance(self.model, HasSpec))
        self.spec = spec or (self._builder.spec_of(self.model) if self._builder else spec_of(self.model))

        self.aliases: dict[str, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        first_names: dict[int, str] = {}
        for alias, parameter in self.model.named_parameters(remove_duplicate=False):
            self._require_values(alias, parameter)
            name = first_names.setdefault(id(parameter), alias)
            self.aliases.setdefault(name, []).append(alias)
            self.shapes[name] = deepspeed.whole_shape(parameter) or tuple(parameter.shape)
        # The names under which this rank's model holds each parameter, for those that it holds.
        self.held = self.aliases
        self.parts = ModelParts(self.model, self.spec, self.aliases)
        # An engine may replace a parameter object, which the script's optimizer still holds.
        self._originals = {key: (name, weakref.ref(self[name])) for key, name in first_names.items()}
        # The values of parameters that wait on the meta device.
        self._waiting: dict[str, Tensor] = {}
        # Frozen weights that stay in the half precision in which they came.
        self.kept_halves: set[str] = set()
        self._widens_buffers = True
        self.trainable = [name for name in self.shapes if self[name].requires_grad]
        self._dtypes = {name: self[name].dtype for name in self.shapes}

        saved = self.model.state_dict(keep_vars=True)
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        self.buffers = [name for name in buffers if name in saved]
        self.held_buffers = self.buffers
        for name, buffer in buffers.items():
            if buffer.is_meta:
                self._require_values(name, buffer, is_buffer=True)
                self._set(name, self._initial(name, buffer.shape, buffer.dtype))

    def _require_values(self, name: str, tensor: Tensor, is_buffer: bool = False) -> None:
        can_be_made = self.spec.initialise or (self._builder and not is_buffer)
        if nn.parameter.is_lazy(tensor) or (tensor.is_meta and not can_be_made):
            raise ModelError(
                f"The {'buffer' if is_buffer else 'parameter'} {name} has no values yet. Pass a function "
                "that builds the model with real weights (lazy modules called once), or a spec with "
                "initialise. Sharded engines never hold all the weights in either case."
            )

    def __getitem__(self, name: str) -> nn.Parameter:
        return self.model.get_parameter(self.held[name][0])

    @property
    def has_builder(self) -> bool:
        """Whether the weights come from a `Builder`, and so are the same on every rank."""
        return self._builder is not None

    @property
    def shape(self) -> ModelShape:
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        return ModelShape(
            parameters=sum(sizes.values()),
            trainable=sum(sizes[name] for name in self.trainable),
            largest_tensor=max(sizes.values(), default=0),
            architecture=self.spec.architecture,
            frozen_halves=tuple(
                (name, sum(sizes[kept] for kept in self._frozen_halves(half_dtype(name))))
                for name in ("fp32", "bf16", "fp16")
            ),
            parts=self.parts.summary(self.shapes),
            static_graph=self.spec.static_graph,
        )

    @property
    def already_partitioned(self) -> bool:
        return any(deepspeed.whole_shape(parameter) for parameter in self.model.parameters())

    def may_skip_parameters(self, settings: Settings) -> bool:
        """Whether a pass may leave some parameters unused, on all ranks or on some."""
        return settings.find_unused_parameters and not self.spec.static_graph

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of a parameter that the model holds now, or held when it was handed over."""
        name, original = self._originals.get(id(tensor), (None, None))
        if original is not None and original() is tensor:
            return name
        return next((name for name in self.held if self[name] is tensor), None)

    def names_in(self, modules: Iterable[nn.Module]) -> list[str]:
        inside = {id(parameter) for module in modules for parameter in module.parameters()}
        return [name for name in self.held if id(self[name]) in inside]

    def fingerprint(self) -> int | None:
        """A number that follows from the starting weights, and tells this model from a script's others."""
        if self._builder is not None:
            return None  # Its models differ by their seed.
        # Signs, because the last bits of a random weight depend on the processor.
        weights = (self[name].detach() for name in self.trainable[:8] if not self[name].is_meta)
        signs = [(weight.flatten()[:64].cpu().float() > 0).tolist() for weight in weights]
        return zlib.crc32(repr((list(self.shapes.values()), signs)).encode())

    def stored_dtype(self, name: str) -> torch.dtype:
        """The dtype of a parameter's masters."""
        dtype = self._dtypes[name]
        return torch.float32 if dtype.is_floating_point and name not in self.kept_halves else dtype

    def keep_frozen_halves(self, half: torch.dtype | None) -> None:
        self.kept_halves = self._frozen_halves(half)
        self._widens_buffers = bool(half) or not self.kept_halves

    def _frozen_halves(self, half: torch.dtype | None) -> set[str]:
        """The frozen weights in a half dtype that the model can compute with in this precision."""
        dtypes = {name: dtype for name, dtype in self._dtypes.items() if dtype.is_floating_point}
        frozen = dtypes.keys() - self.trainable
        if half:
            return {name for name in frozen if dtypes[name] == half}
        # Without autocast, only the mix of dtypes that the script's model already computes with is safe.
        if all(
            dtype == torch.float32 or (name in frozen and dtype.itemsize == 2)
            for name, dtype in dtypes.items()
        ):
            return {name for name in frozen if dtypes[name] != torch.float32}
        return set()

    def widen(self, names: Iterable[str], autocast: bool, device: torch.device) -> list[str]:
        """Make these weights fp32 where they are not, with any others that then must be. Returns them all."""
        widened = dict.fromkeys(names)
        if not autocast and not self.kept_halves.isdisjoint(widened):
            widened |= dict.fromkeys(sorted(self.kept_halves))
            self._widens_buffers = True
            self.move_buffers(device)
        self.kept_halves.difference_update(widened)
        for name in widened:
            if self[name].dtype != torch.float32:
                self.assign(name, as_fp32(self[name].data))
        return list(widened)

    def copy_from_first_rank(self) -> None:
        """Ranks may have seeded their copies of a script's model differently."""
        if self._builder is not None or world.size() == 1:
            return
        if any(shapes != self.shapes for shapes in world.gather_objects(self.shapes)):
            raise ModelError("The ranks built models with different parameters. Build the same one on each.")
        for tensor in [*self.model.parameters(), *self.model.buffers()]:
            if tensor.numel() and not tensor.is_meta and not deepspeed.whole_shape(tensor):
                values = tensor.data.contiguous()
                world.everyone().copy_from_first(values)
                tensor.data.copy_(values)
                scratch_files.release(tensor)

    def make_skeleton(self) -> None:
        """Put the parameters on the meta device, where they can be cut up at no cost until `load`."""
        for name, shape in self.shapes.items():
            if not self[name].is_meta:
                self._waiting[name] = self[name].data
            self.assign(name, torch.empty(shape, dtype=self.stored_dtype(name), device="meta"))

    def hold_only(self, is_held: Callable[[str], bool]) -> None:
        """Note which names the model still has, once other stages' modules are gone."""
        kept = {name: list(filter(is_held, aliases)) for name, aliases in self.aliases.items()}
        self.held = {name: aliases for name, aliases in kept.items() if aliases}
        self.held_buffers = list(filter(is_held, self.buffers))
        self._waiting = {name: values for name, values in self._waiting.items() if name in self.held}

    def load(self, name: str, device: torch.device, region: Region | None = None) -> None:
        """Give a parameter its first values on `device`. A distributed one reads only its `region`."""
        parameter, dtype = self[name], self.stored_dtype(name)
        if not parameter.is_meta:
            self.assign(name, parameter.data.to(device, dtype).contiguous())
            return
        region = region or Region(0, parameter.numel())
        loaded = torch.empty_like(parameter.detach(), dtype=dtype, device=device)
        local = local_tensor(loaded)
        if self._builder:
            local.copy_(self._builder.part(name, region).view(local.shape))
        else:
            whole = self._waiting.pop(name, None)
            whole = self._initial(name, self.shapes[name], dtype) if whole is None else whole
            local.copy_(region.cut(whole).view(local.shape))
            scratch_files.release(whole)
        self.assign(name, loaded)

    def _initial(self, name: str, shape: Iterable[int], dtype: torch.dtype) -> Tensor:
        assert self.spec.initialise is not None
        values = torch.zeros(tuple(shape), dtype=dtype, device="cpu")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(derive_seed(self._seed, name))
            self.spec.initialise(name, values)
        return values

    def move_buffers(self, device: torch.device) -> None:
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                keeps_dtype = buffer.element_size() == 2 and not self._widens_buffers
                setattr(module, name, (buffer if keeps_dtype else as_fp32(buffer)).to(device))

    def assign(self, name: str, values: Tensor) -> None:
        """Give a parameter new values under all its names, keeping the object where torch allows."""
        parameter = self[name]
        parameter.grad = None
        if type(values) is type(parameter.data) is Tensor and not (parameter.is_meta or values.is_meta):
            parameter.data = values
            return
        replacement = nn.Parameter(values, parameter.requires_grad)
        for alias in self.held[name]:
            self._set(alias, replacement)

    def _set(self, path: str, tensor: Tensor) -> None:
        owner, _, attribute = path.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, tensor)


def shape_of(given: Model) -> ModelShape:
    return ModelState(given).shape


def _build(function: Any, seed: int, hw: Accelerator | None, may_shard: bool) -> nn.Module:
    if not callable(function):
        raise ModelError(
            f"Pass a torch module or a function that builds one, not a {type(function).__name__}."
        )
    # The caller's own random stream goes on as if nothing had been built.
    states = torch.get_rng_state(), hw.get_rng_state() if hw else None
    torch.default_generator.manual_seed(seed)
    if hw:
        hw.seed_device(seed)
    try:
        model = scratch_files.build_in_files(function) if may_shard else function()
    finally:
        torch.set_rng_state(states[0])
        if hw and states[1] is not None:
            hw.set_rng_state(states[1])
    if not isinstance(model, nn.Module):
        raise ModelError(f"The builder returned a {type(model).__name__}. It must return a torch module.")
    return model
