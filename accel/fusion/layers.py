"""The backend's kernels for linear layers, norms and activations.

torch's own layers are known by their exact class. Any other is known only by what it computes.
"""

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from accel import ops
from accel.fusion.classes import change_class
from accel.fusion.twin import Twins, agree, random_values

# From well below any norm's epsilon to beyond any clamp.
_SCALES = (1e-6, 1e-4, 1e-2, 0.3, 1.0, 3.0, 1e2, 1e4)


class _Replacement(nn.Module):
    """A mixin whose `fused` stands for the `forward` of a module that takes one tensor."""

    kernel: str
    title: str

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            return self.fused(args[0])
        return super().forward(*args, **kwargs)

    def fused(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class _LayerNorm(_Replacement):
    kernel, title = "layer_norm", "layer norms"
    weight: Tensor
    bias: Tensor
    eps: float

    def fused(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class _RmsNorm(_Replacement):
    kernel, title = "rms_norm", "RMS norms"
    weight: Tensor

    def fused(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, _epsilon(self))


class _WideRmsNorm(_RmsNorm):
    """It multiplies by the weight before it rounds to the input's dtype."""

    def fused(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.float(), self.weight.float(), _epsilon(self)).to(x.dtype)


class _OffsetRmsNorm(_RmsNorm):
    def fused(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.float(), 1 + self.weight.float(), _epsilon(self)).to(x.dtype)


class _Gelu(_Replacement):
    kernel, title = "gelu", "GELUs"
    form = "none"

    def fused(self, x: Tensor) -> Tensor:
        return ops.gelu(x, self.form)


class _TanhGelu(_Gelu):
    form = "tanh"


class _Swiglu(_Replacement):
    kernel, title = "swiglu", "SwiGLU activations"
    _accel_projections: tuple[str, str, str]

    def fused(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self._accel_projections)
        return down(ops.swiglu(gate(x), up(x)))


def replace_layers(model: nn.Module, twins: Twins, kernels: Collection[str]) -> list[str]:
    """Put each layer on one of `kernels` if it computes the same. Returns sentences for the plan."""
    replaced: Counter[str] = Counter()
    left: set[str] = set()
    verdicts: dict[object, type[_Replacement] | None] = {}
    for module in model.modules():
        if "forward" in vars(module) or isinstance(module, _Replacement):
            continue
        if type(module) is nn.Linear:
            if "linear" in kernels:
                module.__class__ = ops.Linear
                replaced["linear layers"] += 1
            continue
        candidates = [one for one in _candidates(module) if one.kernel in kernels]
        if not candidates:
            continue
        key = _description(module)
        if key not in verdicts:
            verdicts[key] = next((one for one in candidates if _holds(one, module, twins)), None)
        if replacement := verdicts[key]:
            if replacement is _Swiglu:
                vars(module)["_accel_projections"] = _projections(twins.make(module))
            change_class(module, replacement)
            replaced[replacement.title] += 1
        elif issubclass(candidates[0], _RmsNorm):
            left.add(type(module).__name__)
    counts = ", ".join(f"{number} {title}" for title, number in replaced.items())
    sentences = [f"These run on the backend's kernels: {counts}."] if replaced else []
    if left:
        sentences.append(f"{', '.join(sorted(left))} is not replaced: no kernel computes the same.")
    return sentences or ["No layer is replaced: no kernel in use computes the same as one."]


def _candidates(module: nn.Module) -> tuple[type[_Replacement], ...]:
    if type(module) is nn.LayerNorm:
        return (_LayerNorm,) if len(module.normalized_shape) == 1 and module.bias is not None else ()
    if not _takes_one_tensor(type(module)) or module._buffers:
        return ()
    weights = [name for name, weight in module._parameters.items() if weight is not None]
    if module._modules:
        return (_Swiglu,) if len(module._modules) == 4 and not weights else ()
    if weights == ["weight"] and _epsilon(module) is not None:
        return _RmsNorm, _WideRmsNorm, _OffsetRmsNorm
    is_activation = type(module) is nn.GELU or type(module).__module__ == "transformers.activations"
    return (_Gelu, _TanhGelu) if is_activation and not weights else ()


def _takes_one_tensor(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and code.co_argcount == 2


def _epsilon(norm: nn.Module) -> Any:
    return vars(norm).get("variance_epsilon", vars(norm).get("eps"))


def _description(module: nn.Module) -> object:
    """Equal for modules that compute the same function of their weights."""
    # An activation may hold one of its own methods, whose repr would name the object.
    settings = {
        name: getattr(value, "__func__", value) for name, value in vars(module).items() if name[0] != "_"
    }
    plain = [(name, id(value) if name == "config" else repr(value)) for name, value in settings.items()]
    shapes = [None if weight is None else weight.shape for weight in module._parameters.values()]
    children = [type(child) if child._parameters else _description(child) for child in module.children()]
    return type(module), *plain, *shapes, *children


def _holds(replacement: type[_Replacement], module: nn.Module, twins: Twins) -> bool:
    if replacement is _LayerNorm:
        return True
    twin = twins.make(module)
    try:
        if replacement is _Swiglu:
            return _projections(twin) is not None
        fused = twins.make(module)
        change_class(fused, replacement)
        fused._parameters = twin._parameters
        return _computes(twin, fused.forward)
    except Exception:
        # The module's own code failed on this input, so it is some other kind of layer.
        return False


def _computes(twin: nn.Module, function: Callable[[Tensor], Tensor]) -> bool:
    """Whether values and gradients agree at every scale, and a half-precision input gives the same dtype."""
    weights = {name: nn.Parameter(weight.detach().float()) for name, weight in twin.named_parameters()}
    twin._parameters.update(weights)
    width = weights["weight"].shape[-1] if weights else 64
    x = (random_values(len(_SCALES), 3, width) * torch.tensor(_SCALES, device="cpu")[:, None, None]).float()
    outer = random_values(*x.shape, seed=1).float()
    results = []
    with torch.enable_grad():
        for one in (twin.forward, function):
            y = one(x.requires_grad_().clone())
            results.append([y, *torch.autograd.grad(y, [x, *weights.values()], outer)])
    (y, dx, *dw), (our_y, our_dx, *our_dw) = results
    pairs = [*zip(our_y, y, strict=True), *zip(our_dx, dx, strict=True), *zip(our_dw, dw, strict=True)]
    half = x.detach().bfloat16()
    return all(agree(*pair) for pair in pairs) and twin.forward(half).dtype == function(half).dtype


class _ChildrenAsLeaves(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _projections(twin: nn.Module) -> tuple[str, str, str] | None:
    """The names of gate, up and down, if the whole of `forward` is `down(silu(gate(x)) * up(x))`."""
    nodes = list(_ChildrenAsLeaves(autowrap_modules=()).trace(twin).nodes)  # type: ignore[arg-type]
    if len(nodes) != 7:
        return None
    x, down = nodes[0], nodes[-1].args[0]
    product = _only_input(down)
    if product is None or product.target is not operator.mul:
        return None
    for activated, up in (product.args, product.args[::-1]):
        gate = _only_input(activated)
        if _only_input(gate) is x and _only_input(up) is x:
            activation = twin.get_submodule(activated.target)
            if not list(activation.parameters()) and _computes(activation, F.silu):
                return gate.target, up.target, down.target
    return None


def _only_input(node: object) -> Any:
    """The argument of a call to a module, if it has just one."""
    is_call = isinstance(node, fx.Node) and node.op == "call_module" and not node.kwargs
    return node.args[0] if isinstance(node, fx.Node) and is_call and len(node.args) == 1 else None
