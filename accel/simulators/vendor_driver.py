"""The core's driver over a vendor's own library: its allocator and generators, and its kernels as judge."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_map_only

from accel.simulators import batch_norm, compiling, recurrent, rules
from accel.simulators.card import CARD, refuse_numpy
from accel.simulators.operators import (
    HOST,
    NO_NESTING,
    Arguments,
    Crossing,
    Driver,
    Operator,
    base_name,
    copy_kernel,
    copy_lazy_bits,
    is_view,
    kernel,
    registered,
)
from accel.simulators.stub import Stub

# These launch nothing, so the vendor's own code serves, and with it the caching allocator.
_NO_KERNEL = frozenset(
    [
        "empty",
        "empty_strided",
        "empty_like",
        "resize_",
        "resize_as_",
        "set_",
        "is_set_to",
        "record_stream",
        "is_pinned",
        "_pin_memory",
        "_local_scalar_dense",
        "_to_copy",
        "_lazy_clone",
        "_fused_sdp_choice",
    ]
)
# Philox offsets move in fours.
_DRAW = 4
_LARGE = 2**26
# What the vendors say of a tensor in the wrong place, before the trailer that torch_npu adds to every error.
_MISPLACED = re.compile(r"device|cpu|cuda|npu (tensor|storage)", re.IGNORECASE)


def mixed_seed(seed: int, offset: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr((seed, offset)).encode(), digest_size=7).digest(), "little")


class _Copying(Crossing):
    """The vendor's allocator owns device memory, so each result is copied into a tensor that it made."""

    def __init__(self, spans_devices: bool) -> None:
        super().__init__()
        self.device: torch.device | None = None
        self._spans_devices = spans_devices
        # Views of one device storage share a host storage, by which torch's kernels notice an overlap.
        self._storages: dict[int, UntypedStorage] = {}

    def host_view(self, tensor: Tensor) -> Tensor:
        self.aim_at(tensor.device)
        CARD.check_dtype(tensor.dtype)
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = _host_storage(storage)
        return _view(tensor, self._storages[storage._cdata])

    def aim_at(self, device: torch.device) -> None:
        if device.index is None:
            device = torch.device(device.type, getattr(torch, device.type).current_device())
        if device != self.device:
            CARD.check_index(device.index)
            if self.device is not None and not self._spans_devices:
                raise rules.broken(
                    "other-device",
                    f"Expected all tensors to be on the same device, but found {self.device} and {device}.",
                )
            self.device = device

    def upload(self, result: Tensor) -> Tensor:
        try:
            tensor = torch.empty_like(result, device=self.device)
        except torch.OutOfMemoryError as error:
            raise _out_of_memory(error) from None
        _view(tensor).copy_(result)
        return tensor

    def output(self, view: Tensor) -> Tensor:
        fresh = torch.empty(0, dtype=view.dtype, device=HOST)
        self.pairs[id(fresh)] = (fresh, self.pairs[id(view)][1])
        return fresh

    def follow(self, view: Tensor) -> None:
        tensor = self.pairs[id(view)][1]
        if view.shape != tensor.shape or view.data_ptr() != tensor.data_ptr():
            # The view's memory may be the tensor's, which a resize can free.
            values = view.clone()
            _view(tensor.resize_(values.shape)).copy_(values)


def _host_storage(storage: UntypedStorage) -> Any:
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())


def _view(tensor: Tensor, memory: UntypedStorage | None = None) -> Tensor:
    memory = _host_storage(tensor.untyped_storage()) if memory is None else memory
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return copy_lazy_bits(tensor, view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride()))


def _out_of_memory(error: torch.OutOfMemoryError) -> Exception:
    return rules.broken("out-of-memory", f"{error} ACCEL_SIM_MEMORY sets the size.", rules.DeviceMemoryError)


class VendorDriver(Driver):
    def __init__(self, key: str, stub: Stub) -> None:
        """`key` is the device's dispatch key."""
        self._key, self._stub = key, stub
        self._keys = DispatchKeySet(getattr(DispatchKey, key))
        self._module = getattr(torch, CARD.device_type)
        self._vendors_kernels: dict[str, Any] = {}
        self._accepted: set[tuple[Any, ...]] = set()
        # A library's kernels last only as long as it does.
        self._libraries: dict[str, torch.library.Library] = {}

    @property
    def key(self) -> str:
        return self._key

    def register(
        self, forms: Mapping[str, Callable[..., Any]], kept: Iterable[str] = (), more: Iterable[str] = ()
    ) -> None:
        """Replace the vendor's kernels by the host's. An operator that it has no kernel for stays so.

        `forms` compute operators that the host lacks. Those in `kept` only call other operators, and those in
        `more` launch kernels although they are registered for every device.
        """
        forms = {**batch_norm.KERNELS, **forms}
        left_alone = _NO_KERNEL | set(kept)
        for qualified in registered(self._key) | set(more):
            ours = qualified.startswith("aten::") or qualified in forms
            if ours and base_name(qualified) not in left_alone and not is_view(qualified):
                self._vendors_kernels[qualified] = torch.library.get_kernel(qualified, self._key)
                self.replace(qualified, kernel(qualified, self, forms.get(qualified)))
        self.replace("aten::copy_", copy_kernel(self))
        for qualified, cell in recurrent.CELLS.items():
            self.replace(qualified, cell, self._key, f"Autograd{self._key}")
        self.replace(*NO_NESTING)
        refuse_numpy()
        compiling.run_graphs_eagerly()

    def refuse_launches(self, *keys: str) -> None:
        """Keep the vendor's kernels under these keys where they launch nothing. Some never check a launch."""
        for key in keys:
            for qualified in registered(key):
                if qualified.startswith("aten::") and not is_view(qualified):
                    guarded = partial(
                        self._without_launch, qualified, torch.library.get_kernel(qualified, key)
                    )
                    self.replace(qualified, guarded, key, with_keyset=True)

    def _without_launch(self, qualified: str, vendors: Any, *args: Any, **kwargs: Any) -> Any:
        launches = self._stub.launches()
        try:
            return vendors.call_boxed(*args, **kwargs)
        finally:
            if self._stub.launches() != launches:
                raise rules.not_simulated(f"{qualified} on a sparse, nested or quantized tensor")

    def watch_fallbacks(self, listener: Callable[[str], None]) -> None:
        """Call `listener` with the name of each operator that the vendor has no kernel for, as it runs."""

        def watched(name: str, fallback: Any, *args: Any, **kwargs: Any) -> Any:
            listener(name)
            return fallback.call_boxed(*args, **kwargs)

        portable = [
            f"Composite{kind}"
            for kind in ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
        ]
        for qualified in registered("CPU") - registered(self.key, *portable):
            if qualified.startswith("aten::"):
                fallback = torch.library.get_kernel(qualified, self.key)
                self.replace(
                    qualified, partial(watched, f"aten.{base_name(qualified)}", fallback), with_keyset=True
                )

    def replace(self, qualified: str, function: Callable[..., Any], *keys: str, **options: Any) -> None:
        """Under these dispatch keys, or else the device's own."""
        namespace, _, name = qualified.partition("::")
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is replaced.
            for key in keys or [self._key]:
                self._libraries[namespace].impl(name, function, key, allow_override=True, **options)

    def crossing(self, spans_devices: bool = False) -> Crossing:
        return _Copying(spans_devices)

    def refused_host_argument(
        self, operator: Operator, on_host: Mapping[str, list[Tensor]], args: Any, kwargs: Arguments
    ) -> str | None:
        """The vendor's kernel checks its arguments before it launches, so it can be asked."""
        dims = ((name, *(tensor.dim() for tensor in tensors)) for name, tensors in on_host.items())
        case = (operator.overload, *dims)
        error = None if case in self._accepted else self._objection(operator, args, kwargs)
        if error is None:
            self._accepted.add(case)
        # Any other mistake is left for the host's kernel to report.
        if error is None or not _MISPLACED.search(str(error).partition("[ERROR]")[0]):
            return None
        return max(on_host, key=lambda name: max(tensor.dim() for tensor in on_host[name]))

    def explain_missing_dtype(
        self, operator: Operator, error: Exception, args: Any, kwargs: Any
    ) -> Exception:
        objection = self._objection(operator, args, kwargs)
        return objection or rules.not_simulated(f"{operator.label} with these dtypes ({error})")

    def _objection(self, operator: Operator, args: Any, kwargs: Arguments) -> Exception | None:
        """The vendor's own error for these arguments, if any. It gets copies of those that it writes."""

        def spare(name: str, value: Any) -> Any:
            return tree_map_only(Tensor, Tensor.clone, value) if name in operator.written else value

        args = [spare(name, value) for name, value in zip(operator.positional, args, strict=False)]
        kwargs = {name: spare(name, value) for name, value in kwargs.items()}
        vendors = self._vendors_kernels[operator.overload.name()]
        return self._stub.objection(lambda: vendors.call_boxed(self._keys, *args, **kwargs))

    def next_seed(self, generator: torch.Generator | None, operator: str) -> int:
        if generator is None:
            generator = self._module.default_generators[self._module.current_device()]
        elif generator.device.type != CARD.device_type:
            raise rules.host_generator(operator)
        offset = generator.get_offset()
        generator.set_offset(offset + _DRAW)
        return mixed_seed(generator.initial_seed(), offset)

    def check_room(self, size: int) -> None:
        try:
            if size > _LARGE:
                torch.empty(size, dtype=torch.uint8, device=CARD.device_type)
        except torch.OutOfMemoryError as error:
            raise _out_of_memory(error) from None
