"""Runs each of torch's operators on the host memory behind device tensors, and applies the card's rules."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet

from accel.backends.sim_npu import rules, tensors
from accel.backends.sim_npu.card import CARD
from accel.backends.sim_npu.tensors import block_of, device_view, host_view, on_device

_HOST = torch.device("cpu")
_HOST_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)
_FP16_MAX = torch.finfo(torch.float16).max

# torch's own kernels for these work on any device, by way of operators that are simulated.
_LEFT_TO_TORCH = {"copy_", "detach_", "is_pinned", "_pin_memory", "is_same_size", "_has_same_storage_numel"}
# Arguments that may stay on the host, on a card too.
_HOST_ARGUMENTS = {"scalars", "lengths", "input_lengths", "target_lengths", "batch_sizes"}
# Only tensor[indices] takes indices from the host; an embedding does not.
_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
# These compute nothing, so they cannot overflow, and fresh memory may hold anything.
_NO_ARITHMETIC = ("empty", "new_empty", "resize_", "set_")
# Files of torch that widen to float64 for their own purposes, and do as well with float32.
_HARMLESS_WIDENING = ("_tensor_str.py", "grad_scaler.py", "_comparison.py")


@contextmanager
def on_host() -> Iterator[None]:
    """Hide the simulator's own work from the user's autocast and function modes."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_HOST_AUTOCAST):
        yield


class _Crossing:
    """Takes one call's arguments to the host, and brings its results back."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self.storages: dict[int, UntypedStorage] = {}
        self.strays: list[Tensor] = []

    def down(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not on_device(value):
                self.strays.append(value)
                return value
            view = host_view(value)
            self.storages[view.untyped_storage()._cdata] = value.untyped_storage()
            self.pairs[id(view)] = (view, value)
            return view
        if type(value) is list:
            return [self.down(item) for item in value]
        if isinstance(value, torch.TypedStorage):
            value = value._untyped_storage
        if isinstance(value, UntypedStorage) and value.device.type == "npu":
            host = tensors.host_storage(value)
            self.storages[host._cdata] = value
            return host
        return value

    def up(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self.pairs:
                return self.pairs[id(value)][1]
            if value.layout != torch.strided or value.is_nested:
                raise rules.not_simulated("A sparse or nested tensor")
            if value._is_zerotensor():
                value = torch.zeros_like(value)  # Autograd's shorthand for zeros has no memory.
            return device_view(value, self._storage_of(value))
        if isinstance(value, (list, tuple)):
            return type(value)(self.up(item) for item in value)
        return value

    def follow(self, view: Tensor) -> None:
        """Give a tensor that was written the shape and memory that the kernel gave its host view."""
        tensor, storage = self.pairs[id(view)][1], self._storage_of(view)
        same_place = (view.storage_offset(), view.stride()) == (tensor.storage_offset(), tensor.stride())
        if not (same_place and view.shape == tensor.shape and storage is tensor.untyped_storage()):
            tensors.point(tensor, storage, view)

    def _storage_of(self, view: Tensor) -> UntypedStorage:
        host = view.untyped_storage()
        known = self.storages.get(host._cdata)
        if known is not None and known.nbytes() == host.nbytes():
            return known
        block = tensors.Block(host) if known is None else block_of(known)
        block.recount()
        self.storages[host._cdata] = storage = tensors.device_storage(block)
        return storage


class _Operator:
    def __init__(self, name: str, overload: str) -> None:
        self.name = name
        self.overload = getattr(getattr(torch.ops.aten, name), overload or "default")
        arguments = self.overload._schema.arguments
        self.positional = [argument.name for argument in arguments if not argument.kwarg_only]
        self.written = {a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write}
        self.is_random = torch.Tag.nondeterministic_seeded in self.overload.tags
        self.is_factory = any(argument.name == "device" for argument in arguments)
        self.computes = not name.startswith(_NO_ARITHMETIC)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Autograd's queue for a device exists only if the device did at the process's first backward pass.
        torch._C._set_multithreading_enabled(False)
        crossing = _Crossing()
        given = {}
        for name, value in (*zip(self.positional, args, strict=False), *kwargs.items()):
            given[name] = crossing.down(value)
            if crossing.strays:
                self._check_strays(name, crossing.strays)
                crossing.strays.clear()
        if self.name in ("_fused_adam_", "_fused_adamw_"):
            # The card's kernel takes these two and reads neither.
            given.update(grad_scale=None, found_inf=None)
        stays = self._place_result(given) if self.is_factory else True
        written = [view for name in self.written for view in _tensors_in(given.get(name))]
        # Inputs that are already infinite, as in an additive mask, are no overflow.
        watch = CARD.profile.first_generation and self.computes and _all_finite(list(given.values()))
        drawing = self._generator(given.get("generator")) if self.is_random else nullcontext()
        positional = [given.pop(name) for name in self.positional[: len(args)]]
        with drawing:
            result = self.overload(*positional, **given)
        if not stays:
            return result
        if watch:
            _saturate([*_tensors_in(result), *written])
        for view in written:
            crossing.follow(view)
        return crossing.up(result)

    def _check_strays(self, argument: str, strays: list[Tensor]) -> None:
        if self.is_factory or argument in _HOST_ARGUMENTS:
            return
        if argument == "indices" and self.name in _HOST_INDICES:
            return
        for stray in strays:
            # A single number may be read from the host.
            if stray.dim() > 0 or not stray.is_cpu or argument in self.written:
                raise tensors.left_on_host(f"aten.{self.name} (argument {argument!r})", stray)

    def _place_result(self, given: dict[str, Any]) -> bool:
        """Redirect a factory or a copy to the host. Returns whether its result belongs on the device."""
        given.pop("pin_memory", None)
        if given.get("device") is not None and given["device"].type != "npu":
            return False
        given["device"] = _HOST
        if self.name == "_to_copy" and given.get("dtype") is torch.float64 is not given["self"].dtype:
            given["dtype"] = torch.float32
            if not any(frame.f_code.co_filename.endswith(_HARMLESS_WIDENING) for frame in rules.stack()):
                rules.warn("float64", "Ascend cards have no float64, so this cast gives float32.")
        if "size" in given:
            dtype = given.get("dtype") or getattr(given.get("self"), "dtype", torch.get_default_dtype())
            CARD.check_room(math.prod(given["size"]) * dtype.itemsize)
        return True

    def _generator(self, generator: torch.Generator | None) -> Any:
        if generator is None:
            return CARD.drawing()
        if generator._cdata not in CARD.own_generators:  # type: ignore[attr-defined]
            raise rules.broken(
                "host-generator",
                f"aten.{self.name} on the device got a generator on {generator.device}. "
                "Create it with torch.Generator(device), or draw on the host and move the result.",
            )
        return nullcontext()


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _all_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_all_finite, value))
    if isinstance(value, Tensor):
        return not value.is_floating_point() or bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def _saturate(results: list[Tensor]) -> None:
    for result in results:
        if result.dtype is torch.float16 and not result.isfinite().all():
            result.nan_to_num_(nan=_FP16_MAX, posinf=_FP16_MAX, neginf=-_FP16_MAX)
            CARD.overflowed = True


def _kernel(name: str, overload: str) -> Callable[..., Any]:
    operator = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal operator
        operator = operator or _Operator(name, overload)
        with on_host():
            return operator(args, kwargs)

    return kernel


def _view_kernel(name: str, overload: str) -> Callable[..., Any]:
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return operator.redispatch(tensors.CPU_KERNEL, *args, **kwargs)

    return kernel


def _copy_from(source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
    with on_host():
        crossing = _Crossing()
        source, view = crossing.down(source), crossing.down(target)
        view.copy_(source)
        if CARD.profile.first_generation and view is not target and _all_finite(source):
            _saturate([view])
    return target


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    _unscale_on_host(gradients, found_inf, inverse_scale)
    if CARD.overflowed:
        found_inf.fill_(1)


_unscale_on_host = _kernel("_amp_foreach_non_finite_check_and_unscale_", "")
_SPECIAL: dict[str, Callable[..., Any]] = {
    "_copy_from": _copy_from,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    # Keeps nn.TransformerEncoder from packing its rows into a nested tensor.
    "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
    "record_stream": lambda tensor, stream: None,
    # Lets Module.to keep each Parameter object, and with it tied weights and optimizers.
    "_has_compatible_shallow_copy_type": lambda *pair: all(
        tensor.layout == torch.strided
        and (tensor.is_cpu or on_device(tensor))
        and not torch._C._dispatch_keys(tensor).has(DispatchKey.Python)
        for tensor in pair
    ),
}


def register_operators(library: torch.library.Library) -> None:
    """Give the device a kernel for each operator that the host has one for, so that the numbers are equal."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    on_cpu = set(registered("CPU"))
    portable = {
        *registered("CompositeExplicitAutograd"),
        *registered("CompositeExplicitAutogradNonFunctional"),
    }
    for qualified in (on_cpu | portable) - set(registered("CompositeImplicitAutograd")):
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name in _LEFT_TO_TORCH or full_name in _SPECIAL:
            continue
        returns = torch._C._get_schema(f"aten::{name}", overload).returns
        alias = returns[0].alias_info if returns else None
        if alias is None or alias.is_write:
            library.impl(full_name, _kernel(name, overload), "PrivateUse1")
        elif qualified not in portable:
            library.impl(full_name, _view_kernel(name, overload), "PrivateUse1")
    for name, kernel in _SPECIAL.items():
        library.impl(name, kernel, "PrivateUse1")
    library.impl(
        "_has_compatible_shallow_copy_type",
        _SPECIAL["_has_compatible_shallow_copy_type"],
        "AutogradPrivateUse1",
    )
