"""A model on its way into an engine, whose weights are made real one at a time."""

import math
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel.backends import deepspeed
from accel.backends.base import Accelerator
from accel.errors import ModelError
from accel.parallel import scratch_files, world
from accel.plan.shape import ModelShape
from accel.precision import half_dtype


class ModelState:
    """Takes a module, a function that builds one, or one of accel's builders, which has a `skeleton`."""

    def __init__(
        self, given: Any, seed: int = 0, hw: Accelerator | None = None, sharded: bool = False
    ) -> None:
        self._builder = None
        if isinstance(given, nn.Module):
            self.model = given
        elif hasattr(given, "skeleton"):
            self._builder = given.with_seed(seed)
            self.model = self._builder.skeleton()
        else:
            self.model = _build(given, seed, hw, sharded)

        # A tied weight goes by the first of its names.
        self.aliases: dict[str, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        first_names: dict[int, str] = {}
        for alias, parameter in self.model.named_parameters(remove_duplicate=False):
            if nn.parameter.is_lazy(parameter) or (parameter.is_meta and self._builder is None):
                raise ModelError(
                    f"The parameter {alias} has no values yet. Pass a function that builds the model with "
                    "real weights (lazy modules called once); sharded engines still never hold them all."
                )
            name = first_names.setdefault(id(parameter), alias)
            self.aliases.setdefault(name, []).append(alias)
            self.shapes[name] = deepspeed.whole_shape(parameter) or tuple(parameter.shape)
        # An engine may replace a parameter object, which the script's optimizer still holds.
        self._originals = {key: (name, weakref.ref(self[name])) for key, name in first_names.items()}
        # Frozen weights that stay in the half precision in which they came.
        self.kept_halves: set[str] = set()
        self._widens_buffers = True
        self.trainable = [name for name in self.shapes if self[name].requires_grad]
        saved = self.model.state_dict(keep_vars=True)
        self.buffers = [name for name, _ in self.model.named_buffers(remove_duplicate=False) if name in saved]

    def __getitem__(self, name: str) -> nn.Parameter:
        return self.model.get_parameter(name)

    @property
    def is_users(self) -> bool:
        """Whether the model is not one of accel's own."""
        return not hasattr(getattr(self.model, "architecture", None), "block_parameters")

    @property
    def shape(self) -> ModelShape:
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        return ModelShape(
            parameters=sum(sizes.values()),
            trainable=sum(sizes[name] for name in self.trainable),
            largest_tensor=max(sizes.values(), default=0),
            architecture=None if self.is_users else getattr(self.model, "architecture", None),
            frozen_halves=tuple(
                (name, sum(sizes[kept] for kept in self._frozen_halves(half_dtype(name))))
                for name in ("fp32", "bf16", "fp16")
            ),
        )

    @property
    def already_partitioned(self) -> bool:
        return any(deepspeed.whole_shape(parameter) for parameter in self.model.parameters())

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of a parameter that the model holds now, or held when it was handed over."""
        name, original = self._originals.get(id(tensor), (None, None))
        if original is not None and original() is tensor:
            return name
        return next((name for name, parameter in self.model.named_parameters() if parameter is tensor), None)

    def fingerprint(self) -> int | None:
        """A number that follows from a user's model's starting weights. accel's own differ by their seed."""
        if self._builder is not None or not self.is_users:
            return None
        # Signs, because the last bits of a random weight depend on the processor.
        weights = (self[name].detach() for name in self.trainable[:8])
        signs = [(weight.flatten()[:64].cpu().float() > 0).tolist() for weight in weights]
        return zlib.crc32(repr((list(self.shapes.values()), signs)).encode())

    def keep_frozen_halves(self, half: torch.dtype | None) -> None:
        self.kept_halves = self._frozen_halves(half)
        self._widens_buffers = bool(half) or not self.kept_halves

    def _frozen_halves(self, half: torch.dtype | None) -> set[str]:
        """The frozen weights in a half dtype that the model can compute with in this precision."""
        dtypes = {name: one.dtype for name, one in self.model.named_parameters() if one.is_floating_point()}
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
                self.assign(name, _as_fp32(self[name].data))
        return list(widened)

    def names_in(self, modules: Iterable[nn.Module]) -> list[str]:
        inside = {id(parameter) for module in modules for parameter in module.parameters()}
        return [name for name in self.shapes if id(self[name]) in inside]

    def copy_from_first_rank(self) -> None:
        """Ranks may have seeded their copies of a user's model differently."""
        if self._builder is not None or world.size() == 1:
            return
        if any(shapes != self.shapes for shapes in world.gather_objects(self.shapes)):
            raise ModelError("The ranks built models with different parameters. Build the same one on each.")
        for tensor in [*self.model.parameters(), *self.model.buffers()]:
            if tensor.numel() and not deepspeed.whole_shape(tensor):
                values = tensor.data.contiguous()
                dist.broadcast(values, src=0, group=world.group_for(values))
                tensor.data.copy_(values)
                scratch_files.release(tensor)

    def materialize(self, names: Iterable[str], device: torch.device, in_place: bool = True) -> None:
        """Make these parameters whole tensors on `device`, in fp32 unless they are `kept_halves`.

        Those that are about to be sharded are not moved `in_place`, or a script's optimizer would keep all of
        them whole on the device.
        """
        for name in names:
            values = self._builder.weight(name) if self._builder else self[name].data
            values = values if name in self.kept_halves else _as_fp32(values)
            self.assign(name, values.contiguous().to(device), in_place)

    def move_buffers(self, device: torch.device) -> None:
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                keeps_dtype = buffer.element_size() == 2 and not self._widens_buffers
                setattr(module, name, (buffer if keeps_dtype else _as_fp32(buffer)).to(device))

    def assign(self, name: str, values: Tensor, in_place: bool = True) -> None:
        """Give a parameter new values under all its names, keeping the object where torch allows."""
        parameter = self[name]
        parameter.grad = None
        if (
            in_place
            and type(values) is Tensor
            and type(parameter.data) is Tensor
            and not (parameter.is_meta or values.is_meta)
        ):
            parameter.data = values
            return
        replacement = nn.Parameter(values, parameter.requires_grad)
        for alias in self.aliases[name]:
            owner, _, attribute = alias.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, replacement)


def shape_of(given: Any) -> ModelShape:
    return ModelState(given).shape


def _as_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _build(builder: Any, seed: int, hw: Accelerator | None, sharded: bool) -> nn.Module:
    if not callable(builder):
        raise ModelError(
            f"Pass a torch module or a function that builds one, not a {type(builder).__name__}."
        )
    # The caller's own random stream goes on as if nothing had been built.
    states = torch.get_rng_state(), hw.get_rng_state() if hw else None
    torch.default_generator.manual_seed(seed)
    if hw:
        hw.seed_device(seed)
    try:
        model = scratch_files.build_spilled(builder) if sharded else builder()
    finally:
        torch.set_rng_state(states[0])
        if hw and states[1] is not None:
            hw.set_rng_state(states[1])
    if not isinstance(model, nn.Module):
        raise ModelError(f"The builder returned a {type(model).__name__}. It must return a torch module.")
    return model
