"""Calling the compiled kernels, which see only addresses: what they may be given is decided here."""

import ctypes
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.backends.build import BuildError, Target, cached_path, compiler, load_library
from accel.backends.processor import describe_processor
from accel.errors import BackendError
from accel.torch_internals import operators_are_watched

SWITCH = "ACCEL_CPU_KERNELS"
_SOURCES = Path(__file__).with_name("native")
KERNELS = Target(
    "cpu-kernels",
    (*sorted(_SOURCES.glob("*.cpp")), *sorted(_SOURCES.glob("*.h"))),
    # No fast-math: NaN must spread, and sums must keep their order.
    ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp"),
)

# After the thread count: i is an integer, p an address and d a double.
_SIGNATURES = {
    "attention": "pd",
    "block_backward": "pdppppp",
    "block_forward": "pdpppp",
    "cross_entropy_rows": "iipppp",
    "gelu": "iippp",
    "lamb_measure": "ippppddddp",
    "lamb_move": "ipppddd",
    "linear_backward": "iiipppppp",
    "linear_forward": "iiipppp",
    "multiply_into": "iiipiipiipp",
    "norm_backward": "iiidpppppp",
    "norm_forward": "iiidpppp",
    "packed_attention": "pdppdi",
    "rotary": "iiiipiiippiidp",
    "squared_norms": "ipp",
    "swiglu_backward": "ippppp",
    "swiglu_forward": "ippp",
    "use_sgemm": "p",
}
_TYPES: dict[str, Any] = {"i": ctypes.c_int64, "p": ctypes.c_void_p, "d": ctypes.c_double}
_PLAIN = (Tensor, torch.nn.Parameter)


def switched_off() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in ("0", "false", "no", "off")


def why_absent() -> str | None:
    """Why there will be no kernels, as far as can be told without building them."""
    if switched_off():
        return f"turned off by {SWITCH}"
    return None if compiler() or os.path.exists(cached_path(KERNELS)) else "no C++ compiler was found"


@cache
def functions() -> dict[str, Callable[..., int]]:
    """The kernels by name, built if need be. Where that fails there are none, and one warning."""
    if switched_off():
        return {}
    try:
        library = load_library(KERNELS)
    except BuildError as error:
        warnings.warn(
            f"accel's CPU kernels are not in use, so steps take longer: {error}. Install g++ or name a "
            f"compiler with OpenMP in CXX, or set {SWITCH}=0 to do without them.",
            stacklevel=2,
        )
        return {}
    found = {name: library[name] for name in _SIGNATURES}
    for name, function in found.items():
        function.argtypes = [_TYPES[letter] for letter in "i" + _SIGNATURES[name]]
    found["use_sgemm"](1, None if prefers_own_matmul() else torch_sgemm())
    return dict(found)


def prefers_own_matmul() -> bool:
    """torch's matmuls come from Intel's library, which is tuned for Intel's processors and not for AMD's."""
    processor = describe_processor()
    return processor.vendor == "AuthenticAMD" and "avx2" in processor.features


def torch_sgemm() -> int | None:
    """The address of the BLAS routine that torch itself multiplies with, where it can be found."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).sgemm_, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def takes(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary fp32 host tensors, with nothing watching the operations on them."""
    if operators_are_watched():
        return False
    for tensor in tensors:
        if tensor is not None and not (tensor.dtype is torch.float32 and is_plain(tensor)):
            return False
    return bool(functions())


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.numel() > 0
    )


def keep_for_backward(ctx: Any, output: Tensor, *tensors: Tensor | None) -> Tensor:
    """Save tensors for a `checked_backward`, and return `output`."""
    ctx.save_for_backward(*tensors)
    ctx.shapes = [None if tensor is None else tensor.shape for tensor in (output, *tensors)]
    return output


def checked_backward(backward: Callable[..., Any]) -> Callable[[Any, Tensor], Any]:
    """Call `backward(ctx, gradient, *saved tensors)` if all are what the forward pass left.

    Hooks, and assignments to `.data`, can put any tensor in a saved one's place.
    """

    def guarded(ctx: Any, gradient: Tensor) -> Any:
        # torch's `once_differentiable` would let a second derivative come out as zero.
        if torch.is_grad_enabled():
            raise BackendError(
                f"accel's CPU kernels have no second derivative, so create_graph=True needs {SWITCH}=0."
            )
        tensors = (gradient, *ctx.saved_tensors)
        for tensor, shape in zip(tensors, ctx.shapes, strict=True):
            if shape is not None and not (
                tensor.dtype is torch.float32 and tensor.shape == shape and is_plain(tensor)
            ):
                raise BackendError(
                    f"The forward pass used a plain float32 host tensor of shape {list(shape)}, and the "
                    f"backward pass got a {tensor.dtype} {type(tensor).__name__} of shape "
                    f"{list(tensor.shape)} on {tensor.device} in its place. Change weights only after the "
                    "backward pass, and have a saved-tensor hook unpack what it was given."
                )
        return backward(ctx, *tensors)

    return guarded


def address(tensor: Tensor) -> int:
    start = tensor.data_ptr()
    # Sharding engines free a weight's memory between uses. Reading it then would kill the process.
    if start <= tensor.storage_offset() * 8:
        raise RuntimeError("A tensor's memory was released before a kernel could read it.")
    return start


def run(name: str, *arguments: Tensor | float | None) -> None:
    """Call a kernel. Tensors go by address, and are kept alive meanwhile even if they are temporary."""
    raw = [address(value) if isinstance(value, Tensor) else value for value in arguments]
    if functions()[name](torch.get_num_threads(), *raw):
        raise MemoryError(f"The {name} kernel could not allocate its working memory.")
