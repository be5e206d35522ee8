"""The core: runs an operator on the host memory behind device tensors, under the card's rules."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from accel.simulators import rules
from accel.simulators.card import CARD
from accel.simulators.formulas import HOST_FORMS, in_float32, scales_a_half

HOST = torch.device("cpu")
_HOST_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)
_FP16_MAX = torch.finfo(torch.float16).max
# These compute nothing, so they cannot overflow, and fresh memory may hold anything.
_NO_ARITHMETIC = ("empty", "new_empty", "resize_", "set_")
_HOST_IS_FULL = re.compile(r"can't allocate memory: you tried to allocate (\d+) bytes")

# Keeps nn.TransformerEncoder from packing its rows into a nested tensor.
NO_NESTING = ("aten::_nested_tensor_from_mask_left_aligned", lambda tensor, mask: False)

Arguments = dict[str, Any]


class on_host:
    """Hide the simulator's own work from the user's autocast and function modes."""

    def __enter__(self) -> None:
        self._modes = torch._C.DisableTorchFunction()
        self._autocast = torch._C._ExcludeDispatchKeyGuard(_HOST_AUTOCAST)
        self._modes.__enter__()
        self._autocast.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._autocast.__exit__(*error)
        self._modes.__exit__(*error)


class Crossing(ABC):
    """Takes one call's arguments to the host, and brings its results back."""

    def __init__(self) -> None:
        # Each host view, by its id, with the device tensor that it shows.
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self.host_tensors: list[Tensor] = []

    def down(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu or value.is_meta:
                self.host_tensors.append(value)
                return value
            view = self.host_view(value)
            self.pairs[id(view)] = (view, value)
            return view
        return [self.down(item) for item in value] if type(value) is list else value

    def up(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self.pairs:
                return self.pairs[id(value)][1]
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                raise rules.not_simulated("A sparse, nested or quantized tensor")
            CARD.check_dtype(value.dtype)
            # Autograd's shorthand for zeros has no memory.
            return self.upload(torch.zeros_like(value) if value._is_zerotensor() else value)
        if isinstance(value, (list, tuple)):
            return type(value)(self.up(item) for item in value)
        return value

    @abstractmethod
    def host_view(self, tensor: Tensor) -> Tensor:
        """A host tensor over the same memory."""

    @abstractmethod
    def aim_at(self, device: torch.device) -> None:
        """Put the results on this device, which a factory names."""

    @abstractmethod
    def upload(self, result: Tensor) -> Tensor: ...

    @abstractmethod
    def output(self, view: Tensor) -> Tensor:
        """What to give a kernel for an `out=` argument, which it may resize."""

    @abstractmethod
    def follow(self, view: Tensor) -> None:
        """Give a tensor that was written the shape and values that the kernel gave its host view."""


class Driver(ABC):
    """What the core asks of one kind of device."""

    @abstractmethod
    def crossing(self, spans_devices: bool = False) -> Crossing: ...

    @abstractmethod
    def refused_host_argument(
        self, operator: "Operator", on_host: Mapping[str, list[Tensor]], args: Any, kwargs: Arguments
    ) -> str | None:
        """Of the arguments that hold host tensors, one that the card would refuse."""

    @abstractmethod
    def next_seed(self, generator: torch.Generator | None, operator: str) -> int:
        """Advance a device generator, or the default one, and return a seed for one draw on the host."""

    @abstractmethod
    def check_room(self, size: int) -> None:
        """Raise unless so many bytes fit on the card."""

    def explain_missing_dtype(
        self, operator: "Operator", error: Exception, args: Any, kwargs: Any
    ) -> Exception:
        """The error for a dtype that the host has no kernel for."""
        return error

    def operator(self, overload: Any, compute: Callable[..., Any] | None) -> Callable[[Any, Arguments], Any]:
        """What runs this operator from now on."""
        return Operator(overload, self, compute)


class Operator:
    """One of torch's or a vendor's operators. `compute` takes its arguments by name, on the host."""

    def __init__(self, overload: Any, driver: Driver, compute: Callable[..., Any] | None = None) -> None:
        self.overload, self._driver = overload, driver
        self.name = overload._schema.name.partition("::")[2]
        self.label = overload._schema.name.replace("::", ".")
        arguments = overload._schema.arguments
        self.positional = [argument.name for argument in arguments if not argument.kwarg_only]
        self.written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        self.is_factory = any(argument.name == "device" for argument in arguments)
        self._outputs = [argument.name for argument in arguments if argument.is_out]
        self._first_tensor = next((a.name for a in arguments if "Tensor" in str(a.type) and not a.is_out), "")
        self._table_name = self.name.removesuffix("_")
        self._computes = not self.name.startswith(_NO_ARITHMETIC)
        self._takes_generator = any(argument.name == "generator" for argument in arguments)
        self._is_random = compute is None and torch.Tag.nondeterministic_seeded in overload.tags
        self._by_name = compute
        # The dispatcher hands Python a number for a wrapped one, which few overloads take back as a tensor.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self._tensors_only = [] if takes_numbers else [a.name for a in arguments if str(a.type) == "Tensor"]
        # The dispatcher leaves out arguments that have their default value.
        self._defaults = {a.name: a.default_value for a in arguments if compute and a.has_default_value()}
        self._host_form = HOST_FORMS[self.name](overload) if self.name in HOST_FORMS else overload

    def __call__(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        # In the caller's thread, a backward pass has the user's line on its stack, and survives a fork.
        torch._C._set_multithreading_enabled(False)
        CARD.operators += 1
        crossing = self._driver.crossing()
        given = self._take_down(crossing, args, kwargs)
        stays = self._place_result(crossing, given) if self.is_factory else True
        # Inputs that are already infinite, as in an additive mask, are no overflow.
        watch = CARD.profile.saturates and self._computes and all_finite(list(given.values()))
        try:
            with self._drawing(given):
                result = self._compute(crossing, given, len(args))
        except RuntimeError as error:
            raise self._explain(error, args, kwargs) from None
        if not stays:
            return result
        written = [view for name in self.written for view in tensors_in(given.get(name))]
        if watch:
            saturate([*tensors_in(result), *written])
        for view in written:
            if id(view) in crossing.pairs:
                crossing.follow(view)
        return crossing.up(result)

    def _take_down(self, crossing: Crossing, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        given, on_host = {}, {}
        for name, value in (*zip(self.positional, args, strict=False), *kwargs.items()):
            given[name] = crossing.down(value)
            if crossing.host_tensors:
                on_host[name], crossing.host_tensors = crossing.host_tensors, []
        if on_host and not self.is_factory:
            refused = self._driver.refused_host_argument(self, on_host, args, kwargs)
            if refused:
                raise rules.left_on_host(f"{self.label} (argument {refused!r})", on_host[refused][0])
        for first in tensors_in(given.get(self._first_tensor))[:1]:
            CARD.check_operator_dtype(self._table_name, first.dtype)
        return given

    def _place_result(self, crossing: Crossing, given: Arguments) -> bool:
        """Redirect a factory or a copy to the host. Returns whether its result belongs on the device."""
        given.pop("pin_memory", None)
        if (device := given.get("device")) is not None:
            if device.type != CARD.device_type:
                return False
            crossing.aim_at(device)
        given["device"] = HOST
        if "size" in given:
            dtype = given.get("dtype") or getattr(given.get("self"), "dtype", torch.get_default_dtype())
            self._driver.check_room(math.prod(given["size"]) * dtype.itemsize)
        return True

    def _drawing(self, given: Arguments) -> AbstractContextManager[None]:
        if not self._is_random or not given.get("dropout_p", given.get("dropout", 1)):
            return nullcontext()
        seed = self._driver.next_seed(given.get("generator"), self.label)
        if self._takes_generator and "generator" in given:
            given["generator"] = torch.Generator(HOST).manual_seed(seed)
            return nullcontext()
        return _host_seeded(seed)

    def _compute(self, crossing: Crossing, given: Arguments, positional: int) -> Any:
        def widened() -> Any:
            return in_float32(lambda **wide: self._call(wide, positional), given, self.written)

        try:
            return widened() if scales_a_half(self._table_name, given) else self._call(given, positional)
        except RuntimeError as error:
            if "not implemented for 'Half'" in str(error) or "not implemented for 'BFloat16'" in str(error):
                return widened()
            if not self._outputs or "not resizable" not in str(error):
                raise
        for name in self._outputs:
            views = given[name]
            given[name] = [*map(crossing.output, views)] if type(views) is list else crossing.output(views)
        return self._call(given, positional)

    def _call(self, given: Arguments, positional: int) -> Any:
        if self._by_name:
            return self._by_name(**{**self._defaults, **given})
        names, values = list(given), list(given.values())
        has_number = any(isinstance(given.get(name), (int, float, complex)) for name in self._tensors_only)
        function = self.overload.overloadpacket if has_number else self._host_form
        return function(*values[:positional], **{name: given[name] for name in names[positional:]})

    def _explain(self, error: RuntimeError, args: tuple[Any, ...], kwargs: Arguments) -> Exception:
        """Tell what the simulator cannot do from the user's own mistakes, whose errors stay as they are."""
        said = str(error)
        if isinstance(error, rules.RuleError):
            return error
        if full := _HOST_IS_FULL.search(said):
            self._driver.check_room(int(full[1]))
            return rules.not_simulated(f"A result of {int(full[1]):,} bytes, more than the host has,")
        if "with arguments from the 'CPU' backend" in said:
            return rules.not_simulated(self.label)
        if "not implemented for '" in said:
            return self._driver.explain_missing_dtype(self, error, args, kwargs)
        return error


def kernel(qualified: str, driver: Driver, compute: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The device's kernel for an operator named like "aten::add.Tensor"."""
    operator = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal operator
        # On first use, since a process calls few of the two thousand.
        operator = operator or driver.operator(find_operator(qualified), compute)
        with on_host():
            return operator(args, kwargs)

    return run


def copy_kernel(driver: Driver) -> Callable[..., Tensor]:
    """`copy_`, the one operator that crosses between the host and the device."""

    def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        torch._C._set_multithreading_enabled(False)
        CARD.operators += 1
        with on_host():
            values, view = driver.crossing(spans_devices=True).down([source, target])
            view.copy_(values)
            if CARD.profile.saturates and view is not target and all_finite(values):
                saturate([view])
        return target

    return copy


def find_operator(qualified: str) -> Any:
    namespace, _, full_name = qualified.partition("::")
    name, _, overload = full_name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def registered(*keys: str) -> set[str]:
    """The operators that have a kernel under any of these dispatch keys."""
    names = {name for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
    # A vendor may register a kernel for an operator that this release of torch does not define.
    return names & {schema.name + f".{schema.overload_name}".rstrip(".") for schema in _schemas()}


@cache
def _schemas() -> list[Any]:
    return torch._C._jit_get_all_schemas()


def base_name(qualified: str) -> str:
    return qualified.partition("::")[2].partition(".")[0]


def is_view(qualified: str) -> bool:
    name, _, overload = qualified.partition(".")
    returns = torch._C._get_schema(name, overload).returns
    alias = returns[0].alias_info if returns else None
    return alias is not None and not alias.is_write


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in `value`, at any depth of lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def copy_lazy_bits(source: Tensor, target: Tensor) -> Tensor:
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)
    return target


def all_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(all_finite, value))
    if isinstance(value, Tensor):
        return not value.is_floating_point() or bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def saturate(results: list[Tensor]) -> None:
    for result in results:
        if result.dtype is torch.float16 and not result.isfinite().all():
            result.nan_to_num_(nan=_FP16_MAX, posinf=_FP16_MAX, neginf=-_FP16_MAX)
            CARD.overflowed = True


@contextmanager
def _host_seeded(seed: int) -> Iterator[None]:
    """For kernels that take no generator. The host's own stream stays where it was."""
    generator = torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
