"""What Adam, LAMB and BertAdam share: two running moments for each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from accel.backends.sizes import UPDATE_BUCKET
from accel.errors import SettingsError
from accel.optim.norms import SumOverShards


@dataclass
class Bucket:
    """Parameters that share their options, step count, device and dtype."""

    options: dict[str, Any]
    step: int
    # A 0-d boolean on the device. Where it is true, the step must change nothing.
    skip: Tensor | None = None
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    first: list[Tensor] = field(default_factory=list)
    second: list[Tensor] = field(default_factory=list)
    elements: int = 0

    def unless_skipped(self, value: float, otherwise: float) -> Any:
        """`value`, or a 0-d tensor that holds `otherwise` if the device skips the step."""
        if self.skip is None:
            return value
        return self.skip.new_full((), value, dtype=torch.float32).masked_fill_(self.skip, otherwise)

    def advance_moments(self, grads: Sequence[Tensor]) -> None:
        beta1, beta2 = self.options["betas"]
        if self.skip is None:
            torch._foreach_lerp_(self.first, list(grads), 1 - beta1)
        else:
            for grad in grads:
                grad.masked_fill_(self.skip, 0)
            torch._foreach_mul_(self.first, self.unless_skipped(beta1, 1))
            torch._foreach_add_(self.first, list(grads), alpha=1 - beta1)
        torch._foreach_mul_(self.second, self.unless_skipped(beta2, 1))
        torch._foreach_addcmul_(self.second, list(grads), list(grads), 1 - beta2)

    def direction(self) -> Sequence[Tensor]:
        """m / (sqrt(v) + eps) + weight_decay * p."""
        direction = torch._foreach_sqrt(self.second)
        torch._foreach_add_(direction, self.options["eps"])
        direction = torch._foreach_div(self.first, direction)
        if self.options["weight_decay"]:
            torch._foreach_add_(direction, self.params, alpha=self.options["weight_decay"])
        return direction

    def bias_corrections(self) -> tuple[float, float]:
        if not self.options["bias_correction"]:
            return 1.0, 1.0
        beta1, beta2 = self.options["betas"]
        return 1 - beta1**self.step, 1 - beta2**self.step


class MomentOptimizer(torch.optim.Optimizer, ABC):
    # An engine sets this when the parameters are shards of larger tensors.
    sum_over_shards: SumOverShards | None = None
    # An engine sets this for a step that the device may skip. See `Bucket.skip`.
    skip: Tensor | None = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not defaults[name] >= 0:
                raise SettingsError(f"{name} is {defaults[name]}; it must be 0 or more.")
        if len(defaults["betas"]) != 2 or not all(0 <= beta < 1 for beta in defaults["betas"]):
            raise SettingsError(f"betas is {defaults['betas']}; give two numbers from 0 to below 1.")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Returns the loss of `closure`, if there is one."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._update(list(self._buckets()))
        return loss

    @abstractmethod
    def _update(self, buckets: list[Bucket]) -> None: ...

    def _whole_sums(self, buckets: list[Bucket], sums: list[Tensor], columns: int) -> Sequence[Tensor]:
        """Turn each bucket's [tensors, columns] local sums into sums over all shards."""
        if self.sum_over_shards is None:
            return sums
        params = [param for bucket in buckets for param in bucket.params]
        whole = self.sum_over_shards(params, torch.cat(sums) if sums else torch.zeros(0, columns))
        return whole.split([len(bucket.params) for bucket in buckets]) if buckets else []

    def _buckets(self) -> Iterator[Bucket]:
        for group in self.param_groups:
            filling: dict[tuple[Any, ...], Bucket] = {}
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                state["step"] += 1
                kind = (state["step"], param.device, param.dtype)
                bucket = filling.setdefault(kind, Bucket(group, state["step"], self.skip))
                bucket.params.append(param)
                bucket.grads.append(param.grad.to_dense())
                bucket.first.append(state["exp_avg"])
                bucket.second.append(state["exp_avg_sq"])
                bucket.elements += param.numel()
                if bucket.elements >= UPDATE_BUCKET:
                    yield filling.pop(kind)
            yield from filling.values()
