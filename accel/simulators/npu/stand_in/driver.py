"""The stand-in's side of the core: its memory, its generators, and the card's rule for host tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey

from accel.simulators import batch_norm, recurrent, rules
from accel.simulators.callers import stack
from accel.simulators.card import CARD
from accel.simulators.npu import kernels
from accel.simulators.npu.stand_in import tensors
from accel.simulators.npu.stand_in.state import STATE
from accel.simulators.npu.stand_in.tensors import block_of, device_view, host_view, on_device
from accel.simulators.operators import (
    NO_NESTING,
    Arguments,
    Crossing,
    Driver,
    Operator,
    base_name,
    copy_kernel,
    find_operator,
    is_view,
    kernel,
    registered,
)

# torch's own kernels for these work on any device, by way of operators that are simulated.
_LEFT_TO_TORCH = frozenset(
    [
        "copy_",
        "detach_",
        "is_pinned",
        "_pin_memory",
        "is_same_size",
        "_has_same_storage_numel",
        "_pack_padded_sequence",
    ]
)
# Arguments that may stay on the host, on a card too.
_HOST_ARGUMENTS = {"scalars", "lengths", "input_lengths", "target_lengths", "batch_sizes"}
# Only tensor[indices] takes indices from the host; an embedding does not.
_HOST_INDICES = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
# Operators whose kernel on the card looks for a 0-dim host tensor, and reads it as a number.
_HOST_NUMBERS = frozenset(
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "floor_divide",
        "fmod",
        "remainder",
        "pow",
        "atan2",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "maximum",
        "minimum",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "logical_and",
        "logical_or",
        "where",
        "bernoulli",
        "_foreach_add",
        "_foreach_mul",
        "_foreach_div",
    ]
)
# The first generation compiles these online, from tensors on the device alone.
_ONLY_ON_THE_SECOND_GENERATION = {"pow", "where", "lerp"}
_HOST_NUMBER_ARGUMENTS = {"value", "values", "weight", "lr"}
# Files of torch that widen to float64 for their own purposes, and do as well with float32.
_HARMLESS_WIDENING = ("_tensor_str.py", "grad_scaler.py", "_comparison.py")


class _Sharing(Crossing):
    """A device tensor holds a host storage, so a result's memory becomes the card's without a copy."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, UntypedStorage] = {}

    def down(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):
            value = value._untyped_storage
        if isinstance(value, UntypedStorage) and value.device.type == "npu":
            host = tensors.host_storage(value)
            self.storages[host._cdata] = value
            return host
        return super().down(value)

    def host_view(self, tensor: Tensor) -> Tensor:
        view = host_view(tensor)
        self.storages[view.untyped_storage()._cdata] = tensor.untyped_storage()
        return view

    def aim_at(self, device: torch.device) -> None:
        # torch reports every tensor of a device written in Python as npu:0, so that index is any rank's.
        if device.index:
            tensors.check_index(device.index)

    def upload(self, result: Tensor) -> Tensor:
        return device_view(result, self._storage_of(result))

    def output(self, view: Tensor) -> Tensor:
        return view

    def follow(self, view: Tensor) -> None:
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


class _StandInDriver(Driver):
    def crossing(self, spans_devices: bool = False) -> Crossing:
        return _Sharing()

    def refused_host_argument(
        self, operator: Operator, on_host: Mapping[str, list[Tensor]], args: Any, kwargs: Arguments
    ) -> str | None:
        name = operator.name.removesuffix("_")
        for argument, given in on_host.items():
            if argument in _HOST_ARGUMENTS or (argument == "indices" and name in _HOST_INDICES):
                continue
            numbers = all(tensor.is_cpu and not tensor.dim() for tensor in given)
            read = name in _HOST_NUMBERS or argument in _HOST_NUMBER_ARGUMENTS
            read &= CARD.profile.generation > 1 or name not in _ONLY_ON_THE_SECOND_GENERATION
            if not (numbers and read) or argument in operator.written:
                return argument
        return None

    def next_seed(self, generator: torch.Generator | None, operator: str) -> int:
        if generator is not None and generator._cdata not in STATE.own_generators:  # type: ignore[attr-defined]
            raise rules.host_generator(operator)
        return int(torch.randint(2**62, (), generator=generator or STATE.generator, device="cpu"))

    def check_room(self, size: int) -> None:
        STATE.check_room(size)


DRIVER = _StandInDriver()
_copy, _convert = copy_kernel(DRIVER), kernel("aten::_to_copy", DRIVER)


def _to_copy(tensor: Tensor, **options: Any) -> Tensor:
    stays = options.get("device") is None or options["device"].type == "npu"
    if stays and options.get("dtype") is torch.float64 is not tensor.dtype:
        options["dtype"] = torch.float32
        if not any(frame.f_code.co_filename.endswith(_HARMLESS_WIDENING) for frame in stack()):
            rules.warn("float64", "Ascend cards have no float64, so this cast gives float32.")
    return _convert(tensor, **options)


def _view_kernel(qualified: str) -> Callable[..., Any]:
    operator = find_operator(qualified)

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return operator.redispatch(tensors.CPU_KERNEL, *args, **kwargs)

    return run


def _keeps_its_object(*pair: Tensor) -> bool:
    """Lets Module.to keep each Parameter object, and with it tied weights and optimizers."""
    return all(
        tensor.layout == torch.strided
        and (tensor.is_cpu or on_device(tensor))
        and not torch._C._dispatch_keys(tensor).has(DispatchKey.Python)
        for tensor in pair
    )


_SPECIAL: dict[str, Callable[..., Any]] = {
    "aten::_copy_from": lambda source, target, non_blocking=False: _copy(target, source),
    "aten::_to_copy": _to_copy,
    **dict([NO_NESTING]),
    "aten::record_stream": lambda tensor, stream: None,
}
_ABOVE_AUTOGRAD = {**recurrent.CELLS, "aten::_has_compatible_shallow_copy_type": _keeps_its_object}


def register_operators(library: torch.library.Library) -> None:
    """Give the device a kernel for each operator that the host has one for, so that the numbers are equal."""
    forms = {**batch_norm.KERNELS, **kernels.TORCH_KERNELS}
    portable = registered("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for qualified in (registered("CPU") | portable | set(forms)) - registered("CompositeImplicitAutograd"):
        special = qualified in _SPECIAL or qualified in _ABOVE_AUTOGRAD
        if special or not qualified.startswith("aten::") or base_name(qualified) in _LEFT_TO_TORCH:
            continue
        if not is_view(qualified):
            library.impl(qualified, kernel(qualified, DRIVER, forms.get(qualified)), "PrivateUse1")
        elif qualified not in portable:
            library.impl(qualified, _view_kernel(qualified), "PrivateUse1")
    for qualified, function in {**_SPECIAL, **_ABOVE_AUTOGRAD}.items():
        library.impl(qualified, function, "PrivateUse1")
    for qualified, function in _ABOVE_AUTOGRAD.items():
        library.impl(qualified, function, "AutogradPrivateUse1")
