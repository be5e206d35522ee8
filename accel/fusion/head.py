"""The head and the loss in chunks, on the labelled positions only.

The head returns `DeferredLogits`, which hold no values. The model's own code casts, scales and reshapes them,
and hands them to cross-entropy, and only then is the head computed. So the model's own shift, divisor and
auxiliary losses all still apply.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel import ops
from accel.backends.sizes import HOST_CHUNK
from accel.backends.transfers import upload
from accel.errors import ModelError
from accel.fusion.current import current_call
from accel.fusion.placeholders import Placeholder, name_of

# Each is a factor, or None for tanh.
Steps = tuple[float | None, ...]


class DeferringHead(ops.VocabularyHead):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Outside the module's hooks, so that a sharding engine gathers the weight only for the real call.
        call = current_call()
        if call is None or not call.defers_logits or len(args) != 1 or kwargs:
            return super().__call__(*args, **kwargs)
        hidden = args[0]
        places = numpy.arange(math.prod(hidden.shape[:-1])).reshape(hidden.shape[:-1])
        device_type = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
        )
        return _Recipe(
            self, hidden, call.labelled, places, hidden.new_full((), torch.nan, dtype=dtype)
        ).logits()

    def forward(self, hidden: Tensor, targets: Tensor | None = None, steps: Steps = ()) -> Tensor:
        """With `steps`, which the chunked loss cannot apply, each chunk's logits are computed twice."""
        if targets is None:
            logits = super().forward(hidden)
            # Tensor parallelism leaves them split by token, and the model's code expects them whole.
            return logits.full_tensor() if hasattr(logits, "full_tensor") else logits
        if not steps:
            return super().forward(hidden, targets)
        size = max(HOST_CHUNK // self.out_features, 1)
        sums = [
            checkpoint(self._summed_loss, rows, chunk, steps, use_reentrant=False, preserve_rng_state=False)
            for rows, chunk in zip(hidden.split(size), targets.split(size), strict=True)
        ]
        return torch.stack(sums).sum() / (targets != ops.IGNORED).sum().clamp(min=1)

    def _summed_loss(self, hidden: Tensor, targets: Tensor, steps: Steps) -> Tensor:
        return _summed_loss(super().forward(hidden), targets, steps)


def _summed_loss(logits: Tensor, targets: Tensor, steps: Steps) -> Tensor:
    return F.cross_entropy(_after(logits, steps).float(), targets, reduction="sum")


def _after(logits: Tensor, steps: Steps) -> Tensor:
    for factor in steps:
        logits = logits.tanh() if factor is None else logits * factor
    return logits


@dataclass(frozen=True, eq=False)
class _Recipe:
    head: DeferringHead
    hidden: Tensor
    labelled: NDArray | None
    # For each row of the logits as they now stand, its row in the flattened hidden states.
    places: NDArray
    filler: Tensor
    steps: Steps = ()
    is_detached: bool = False

    def logits(self) -> "DeferredLogits":
        logits = self.filler.expand(*self.places.shape, self.head.out_features).as_subclass(DeferredLogits)
        logits.recipe = self
        return logits

    def values(self) -> Tensor:
        hidden = self.hidden.flatten(0, -2)[upload(self.places.copy(), self.hidden.device)]
        return _after(self.head(hidden), self.steps)

    def after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Recipe | None":
        """The recipe for the result of a method, or None if that needs the values."""
        width = self.head.out_features
        if name == "contiguous":
            return self
        if name == "detach":
            # ZeRO 3 detaches a module's output inside an autograd function, which then stands for it.
            return replace(self, is_detached=self.is_detached or torch.is_grad_enabled())
        if name in ("float", "to"):
            return replace(self, filler=getattr(self.filler, name)(*args, **kwargs))
        if name == "tanh":
            return replace(self, steps=(*self.steps, None))
        if name in ("mul", "div") and len(args) == 1 and isinstance(args[0], (int, float)) and not kwargs:
            return replace(self, steps=(*self.steps, args[0] if name == "mul" else 1 / args[0]))
        if name in ("view", "reshape") and args in ((-1, width), (self.places.size, -1)):
            return replace(self, places=self.places.reshape(-1))
        if name == "getitem":
            rows = numpy.broadcast_to(self.places[..., None], (*self.places.shape, width))
            index = args[0] if isinstance(args[0], tuple) else args
            slices = all(part is ... or (isinstance(part, slice) and part.step is None) for part in index)
            if slices and rows[index].shape[-1] == width:
                return replace(self, places=rows[index][..., 0])
        return None

    def cross_entropy(self, targets: Tensor, reduction: str) -> Tensor:
        hidden, places = self.hidden.flatten(0, -2), self.places
        if self.labelled is not None and self.labelled.size == len(hidden):
            # Without any target one row stays, so that every weight still gets its gradient of zero.
            rows = numpy.flatnonzero(self.labelled.ravel()[places])
            rows = rows if len(rows) else numpy.arange(1)
            if len(rows) < len(places):
                targets, places = targets.index_select(0, upload(rows, targets.device)), places[rows]
        if len(places) < len(hidden):
            hidden = hidden.index_select(0, upload(numpy.ascontiguousarray(places), hidden.device))
        count = (targets != ops.IGNORED).sum()
        if not self.steps:
            mean = self.head(hidden, targets)
        elif None not in self.steps and self.head.bias is None:
            mean = self.head(hidden * math.prod(filter(None, self.steps)), targets)
        elif hasattr(self.head.weight, "device_mesh"):
            # A split head gathers its own logits.
            mean = _summed_loss(self.head(hidden), targets, self.steps) / count.clamp(min=1)
        else:
            mean = self.head(hidden, targets, self.steps)
        # torch's mean over no targets is NaN, with a gradient of zero.
        loss = mean * count if reduction == "sum" else mean + (count / count - 1)
        return loss.detach() if self.is_detached else loss


class DeferredLogits(Placeholder):
    recipe: _Recipe

    @classmethod
    def compute(cls, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if args and isinstance(logits := args[0], DeferredLogits):
            if func is F.cross_entropy and logits.dim() == 2 and _is_plain_cross_entropy(args, kwargs):
                return logits.recipe.cross_entropy(args[1], kwargs.get("reduction", "mean"))
            method = {"truediv": "div", "rmul": "mul"}.get(name.strip("_"), name.strip("_"))
            if recipe := logits.recipe.after(method, args[1:], kwargs):
                if name.endswith("_") and not name.endswith("__"):
                    logits.recipe = recipe
                return recipe.logits()
        raise ModelError(
            f"The model applies {name} to its logits, and the fused loss never computes them all. "
            "Pass fuse=False, or set the model's loss before accel.prepare."
        )


def _is_plain_cross_entropy(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return (
        len(args) == 2
        and args[1].dtype == torch.int64
        and all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
        and options.get("ignore_index", ops.IGNORED) == ops.IGNORED
        and options.get("reduction", "mean") in ("mean", "sum")
        and not options.get("label_smoothing")
    )
