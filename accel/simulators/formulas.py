"""Host forms of what every card computes and torch's CPU kernels do not, or not in the same way."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_HALVES = (torch.float16, torch.bfloat16)
Function = Callable[..., Any]


def in_float32(function: Function, given: Mapping[str, Any], written: Collection[str] = ()) -> Any:
    """Compute in fp32 and round the results, as a card does with half inputs."""
    halves = [leaf.dtype for leaf in tree_leaves(given) if isinstance(leaf, Tensor) and leaf.dtype in _HALVES]
    if not halves:
        return function(**given)
    originals: dict[int, Tensor] = {}

    def widen(tensor: Tensor) -> Tensor:
        wide = tensor.float() if tensor.dtype in _HALVES else tensor
        originals[id(wide)] = tensor
        return wide

    def narrow(result: Tensor) -> Tensor:
        if id(result) in originals:
            return originals[id(result)]
        return result.to(halves[0]) if result.dtype is torch.float32 else result

    wide = tree_map_only(Tensor, widen, dict(given))
    results = function(**wide)
    for tensor in tree_leaves([wide.get(name) for name in written]):
        if tensor is not None and originals[id(tensor)] is not tensor:
            originals[id(tensor)].resize_(tensor.shape).copy_(tensor)
    return tree_map_only(Tensor, narrow, results)


def scales_a_half(operator: str, given: Mapping[str, Any]) -> bool:
    """A card keeps a single factor in fp32. The host rounds it to half, where a loss scale overflows."""
    if operator not in ("add", "sub", "mul", "div"):
        return False
    operands = given["self"], given["other"]
    has_factor = "alpha" in given or any(isinstance(each, Tensor) and not each.dim() for each in operands)
    return has_factor and torch.result_type(*operands) in _HALVES


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor | None, dims: int, eps: float) -> tuple[Tensor, Tensor]:
    """Over the last `dims` dimensions. Also returns the inverse root mean squares."""
    inverse = torch.rsqrt(at_least_float32(x).square().mean(tuple(range(-dims, 0)), keepdim=True) + eps)
    return (x * inverse if weight is None else x * inverse * weight).to(x.dtype), inverse


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, inverse: Tensor, dims: int
) -> tuple[Tensor, Tensor]:
    """The weight's gradient is fp32."""
    normed, grad = x * inverse, at_least_float32(grad)
    scaled = grad if weight is None else grad * weight
    by_x = (scaled - normed * (scaled * normed).mean(tuple(range(-dims, 0)), keepdim=True)) * inverse
    return by_x.to(x.dtype), (grad * normed).sum_to_size(x.shape[-dims:])


def _matmul(operator: Any) -> Function:
    """Most processors have no half-precision matmul, and torch's substitute is a hundred times slower."""
    if "dtype" in operator._overloadname:
        return _matmul_with_dtype(operator)

    def compute(*args: Any, **kwargs: Any) -> Any:
        dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        # Mixed dtypes are the user's mistake, which the kernel reports.
        if len(dtypes) > 1 or dtypes.isdisjoint(_HALVES):
            return operator(*args, **kwargs)
        given = {"args": args, **kwargs}
        return in_float32(lambda args, **options: operator(*args, **options), given, ["out"])

    return compute


def _matmul_with_dtype(operator: Any) -> Function:
    def compute(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        *inputs, dtype = args
        result = operator.overloadpacket(*(tensor.float() for tensor in inputs), **kwargs).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return compute


def _softmax(operator: Any) -> Function:
    return lambda x, dim, half_to_float, **out: operator(x.float() if half_to_float else x, dim, False, **out)


def _softmax_backward(operator: Any) -> Function:
    def compute(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, **out: Any) -> Tensor:
        return operator(grad, output, dim, grad.dtype, **out).to(input_dtype)

    return compute


def _histc(operator: Any) -> Function:
    def compute(x: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        counts = torch.histc(x if x.dtype is torch.float32 else x.double(), *args, **kwargs).to(x.dtype)
        return counts if out is None else out.resize_(counts.shape).copy_(counts)

    return compute


_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_convolution", "convolution_backward")
# Each takes an overload of the operator, and returns what to call in its place.
HOST_FORMS: dict[str, Callable[[Any], Function]] = {
    **dict.fromkeys(_MATMULS, _matmul),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    "histc": _histc,
}
