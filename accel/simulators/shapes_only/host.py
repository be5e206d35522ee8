"""Keeps a model that is built, or offloaded, on the host from taking the host's memory.

Large float tensors are left unwritten by the operators that initialise and update weights. Any other
operator computes as usual, on pages that read as zeros.
"""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from accel.simulators.operators import HOST, base_name, find_operator, registered, tensors_in
from accel.simulators.shapes_only import values
from accel.simulators.shapes_only.outlines import to_meta
from accel.simulators.shapes_only.wrapping import wrap
from accel.simulators.vendor_driver import VendorDriver

_FILLS = ("fill_", "zero_", "normal_", "uniform_", "bernoulli_")
# Their kernels take a Python number only as a tensor.
_BINARY = ("add", "sub", "mul", "div")
_ARITHMETIC = (
    *_BINARY,
    *("addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "erfinv", "lerp", "maximum", "pow", "sqrt"),
    *("cat", "linalg_vector_norm", "_fused_adam", "_fused_adamw", "_fused_sgd"),
)
# So many bytes of large tensors that are no parameters are still filled, since they may be a script's data.
_ALLOWANCE = 2**28
_LIBC = ctypes.CDLL(None)
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > values.MOST_FLOATS and values.is_float(tensor.dtype)


def _is_blank(tensor: Tensor) -> bool:
    return _is_large(tensor) and values.grade_of([tensor]) == values.BLANK


def _leave_blank(tensor: Tensor) -> None:
    """Trade its pages for zeros that count against no limit, or Linux would refuse a DataLoader its fork."""
    storage = tensor.untyped_storage()
    is_own = storage.resizable() and not storage.is_shared() and values.fills_storage(tensor)
    if is_own and _is_large(tensor) and not _is_blank(tensor):
        start, size = storage.data_ptr(), storage.nbytes()
        head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        pages = ctypes.c_void_p(start + head), ctypes.c_size_t(size - head - tail)
        _LIBC.mmap(*pages, access, kind | _MAP_FIXED | _MAP_NORESERVE, -1, ctypes.c_long(0))
        ctypes.memset(start, 0, head)
        ctypes.memset(start + size - tail, 0, tail)
    values.lose(tensor, values.stand_in(tensor.dtype))


class _Filler:
    def __init__(self) -> None:
        self._left = _ALLOWANCE

    def __call__(self, kernel: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if _is_large(target):
            if target.requires_grad or target.nbytes > self._left or any(map(_is_blank, tensors_in(args))):
                _leave_blank(target)
                return target
            self._left -= target.nbytes
            if values.fills_storage(target):
                values.set_grade(target, values.KNOWN)
        return kernel(target, *args, **kwargs)

    def copy(self, kernel: Callable[..., Tensor], target: Tensor, source: Any, *args: Any) -> Tensor:
        return self(kernel, target, _as_tensor(source, target), *args)


def _as_tensor(number: Any, other: Any) -> Tensor:
    """One that gives the same result beside `other` as the number does."""
    if isinstance(number, Tensor):
        return number
    dtype = torch.result_type(other, number)
    if isinstance(other, Tensor) and other.dim() and other.dtype == dtype and not dtype.is_complex:
        dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(number)]
    return torch.tensor(number, dtype=dtype, device=HOST)


def _arithmetic(qualified: str) -> Callable[..., Any]:
    overload, name = find_operator(qualified), base_name(qualified)
    in_place, binary = name.endswith("_"), name.removesuffix("_") in _BINARY

    def run(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if binary:
            args = (_as_tensor(args[0], args[1]), _as_tensor(args[1], args[0]), *args[2:])
        if not any(map(_is_blank, tensors_in(args))):
            return kernel(*args, **kwargs)
        if in_place:
            for tensor in tensors_in(args[0]):
                values.lose(tensor)
            return args[0] if overload._schema.returns else None
        like = overload(*tree_map_only(Tensor, to_meta, args), **kwargs)
        result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=HOST)
        _leave_blank(result)
        return result

    return run


def _has_out(qualified: str) -> bool:
    return any(argument.is_out for argument in find_operator(qualified)._schema.arguments)


def install(driver: VendorDriver) -> None:
    filler = _Filler()
    wrap(driver, "aten::copy_", filler.copy, "CPU")
    for qualified in registered("CPU"):
        name = base_name(qualified)
        if not qualified.startswith("aten::"):
            continue
        if name in _FILLS:
            wrap(driver, qualified, filler, "CPU")
        elif name.removesuffix("_") in _ARITHMETIC and not _has_out(qualified):
            wrap(driver, qualified, _arithmetic(qualified), "CPU")
