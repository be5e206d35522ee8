"""What a run's number format means for its weights, its norm layers and its outputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel import torch_internals
from accel.parallel.calls import Call, wrap_call
from accel.parallel.mesh import uses_fsdp
from accel.plan.plan import Plan
from accel.precision import compute_format, half_dtype


@dataclass(frozen=True)
class Precision:
    """The optimizer always updates fp32 masters. This says what the model computes with."""

    # "fp32", or the half format that autocast uses.
    format: str
    half: torch.dtype | None
    # The dtype of the copies that the model computes with. None where it computes with the masters.
    copies: torch.dtype | None
    # Whether a frozen weight may stay in half precision beside weights in another dtype.
    mixes_dtypes: bool

    @classmethod
    def of(cls, plan: Plan) -> "Precision":
        settings = plan.settings
        half = half_dtype(settings.precision)
        fsdp = uses_fsdp(plan)
        zero = bool(settings.zero) and not fsdp
        copies = half if fsdp or zero or settings.precision == "fp16-master" else None
        # ZeRO has one dtype for all weights.
        mixes_dtypes = torch_internals.FSDP_MIXES_DTYPES if fsdp else half is not None or not zero
        return cls(compute_format(settings.precision), half, copies, mixes_dtypes)

    def adapt_norms(self, model: nn.Module, kept_halves: Iterable[str]) -> None:
        """Let norm layers, which autocast leaves alone on some backends, run with half weights."""
        owners = [name.removesuffix("weight").rstrip(".") for name in kept_halves if _is_weight(name)]
        with_halves = model.modules() if self.copies else map(model.get_submodule, owners)
        for module in with_halves if self.half else ():
            if isinstance(module, (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)) and module.weight is not None:
                module.register_forward_pre_hook(_match_weight)
            elif isinstance(module, torch_internals.NormWithStatistics) and module.affine:
                wrap_call(module, _with_fp32_weights)

    def widen(self, output: Any) -> Any:
        """A model's output for a loss that is computed outside autocast, and should not be rounded."""
        return torch_internals.tree_map_only(Tensor, as_fp32, output) if self.half else output


def as_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def _match_weight(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].to(module.weight.dtype), *args[1:]) if args else args


@torch.compiler.disable
def _with_fp32_weights(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    with _Fp32NormWeights():
        return call(*args, **kwargs)


class _Fp32NormWeights(TorchFunctionMode):
    """Batch norm's weights must match its running statistics, which stay fp32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.batch_norm or func is F.instance_norm:
            kwargs |= {name: kwargs[name].float() for name in ("weight", "bias") if kwargs[name] is not None}
        return func(*args, **kwargs)
