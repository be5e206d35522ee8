"""A model's twin: its modules and code, with stand-ins for its weights, on which replacements are tried.

The real weights may not be loaded yet, and may be too large for the host. A stand-in of any shape is a view
of a short random vector, so a twin of any size needs little memory and little arithmetic.
"""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel.backends.deepspeed import whole_shape

# The rank at which a large stand-in is multiplied.
_RANK = 32


class Twins:
    """Makes twins of one model. They all have the same float64 weights, and are in training mode."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weights: dict[int, nn.Parameter] = {}
        self._configs: dict[int, Any] = {}

    def make(self, part: nn.Module | None = None) -> nn.Module:
        return self._copy(self._model if part is None else part, {})

    def _copy(self, module: nn.Module, made: dict[int, nn.Module]) -> nn.Module:
        if id(module) in made:
            return made[id(module)]
        twin = made[id(module)] = object.__new__(type(module))
        own = vars(twin)
        own.update({k: copy.copy(v) if isinstance(v, (dict, set)) else v for k, v in vars(module).items()})
        own["training"] = True
        if has_hub_kernel(module):
            del own["forward"]
        own["_parameters"] = {name: self._weight(name, one) for name, one in module._parameters.items()}
        own["_buffers"] = {name: _on_host(one) for name, one in module._buffers.items()}
        own["_modules"] = type(module._modules)(
            (name, one if one is None else self._copy(one, made)) for name, one in module._modules.items()
        )
        if hasattr(own.get("config"), "_attn_implementation"):
            own["config"] = self._config(own["config"])
        return twin

    def _weight(self, name: str, real: nn.Parameter | None) -> nn.Parameter | None:
        if real is not None and id(real) not in self._weights:
            shape = whole_shape(real) or tuple(real.shape)
            seed = zlib.crc32(f"{name} {len(self._weights)}".encode())
            values = random_values(sum(shape) + 1, seed=seed)
            values = (
                values * max(shape[-1], 1) ** -0.5 if len(shape) > 1 else values / 4 + ("bias" not in name)
            )
            self._weights[id(real)] = nn.Parameter(values.as_strided(shape, [1] * len(shape)))
        return None if real is None else self._weights[id(real)]

    def _config(self, real: Any) -> Any:
        config = copy.deepcopy(real, self._configs)
        # The other implementations need a device, or half precision.
        if config._attn_implementation not in ("sdpa", "eager", None):
            config._attn_implementation = "eager"
        if getattr(config, "_experts_implementation", None):
            config._experts_implementation = "eager"
        return config


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether Transformers has put a downloaded kernel in place of the `forward` that the class shows."""
    return "forward" in vars(module) and hasattr(module, "kernel_layer_name")


def random_values(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _on_host(buffer: Tensor | None) -> Tensor | None:
    if buffer is None:
        return None
    values = buffer.detach().to("cpu", copy=True) if not buffer.is_meta else buffer
    return values.double() if values.is_floating_point() else values


class Watcher(TorchFunctionMode):
    """Runs a twin without dropout, and notes what its code does.

    Attributes:
        targets: The targets of each cross-entropy.
        counted: The length of each `torch.arange`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[Tensor] = []
        self.counted: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0]
        if func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        elif func is F.softmax:
            # float64's additive mask is infinite in float32, which gives NaN for a row that sees nothing.
            kwargs = kwargs | {"dtype": None}
        elif func is F.embedding:
            return args[1][args[0]]
        elif func is F.linear and len(args) > 1 and _is_large_stand_in(args[1]):
            x, weight, *bias = args
            narrow = F.linear(x, weight[:_RANK]) * (weight.shape[1] / _RANK) ** 0.5
            return F.linear(narrow, weight[:, -_RANK:], *bias, **kwargs)
        elif func is F.cross_entropy:
            self.targets.append(args[1])
            if type(args[0]) is not Tensor:
                # Deferred logits run the head now, and torch has switched this mode off for the call.
                with self:
                    return args[0].__torch_function__(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if func is torch.arange:
            self.counted.add(len(result))
        return result


def _is_large_stand_in(weight: Tensor) -> bool:
    return weight.stride() == (1, 1) and min(weight.shape) > 2 * _RANK


@contextmanager
def watched() -> Iterator[Watcher]:
    """Every run in here draws the same random numbers, and leaves the script's own stream alone."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(0)
    try:
        with torch.no_grad(), Watcher() as watcher:
            yield watcher
    finally:
        torch.set_rng_state(state)


def agree(ours: Tensor, theirs: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether they differ by no more than the float32 steps that models take even in float64."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.detach().double(), theirs.detach().double()
    return not ours.numel() or bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())
