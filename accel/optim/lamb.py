"""LAMB as DeepSpeed defines it: Adam's direction, scaled for each tensor by a clamped trust ratio."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from accel.errors import SettingsError
from accel.ops.dispatch import kernel_for
from accel.optim.moments import Bucket, MomentOptimizer
from accel.optim.norms import squared_norms


class Lamb(MomentOptimizer):
    """LAMB as DeepSpeed defines it, with Adam's moments m and v.

    ```text
    u = m / (sqrt(v) + eps) + weight_decay * p
    c = clamp(|p| / |u|, min_coeff, max_coeff), or 1 where either norm is 0
    p -= lr * c * u, times sqrt(1 - b2^t) / (1 - b1^t) with bias_correction
    ```

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: What is added to the denominator.
        weight_decay: The decoupled weight decay.
        min_coeff: The lowest trust ratio.
        max_coeff: The highest trust ratio.
        bias_correction: Whether the learning rate corrects the moments' bias.

    Example:
        ```python
        optimizer = accel.optim.Lamb(model.parameters(), lr=2e-3, weight_decay=0.01)
        ```
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
        bias_correction: bool = True,
    ) -> None:
        if not 0 <= min_coeff <= max_coeff:
            raise SettingsError(
                f"min_coeff is {min_coeff}; it must lie between 0 and max_coeff, {max_coeff}."
            )
        limits = {"min_coeff": min_coeff, "max_coeff": max_coeff, "bias_correction": bias_correction}
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **limits}
        )

    def _update(self, buckets: list[Bucket]) -> None:
        # Shards exchange all their norms at once; whole tensors can finish bucket by bucket.
        for together in [buckets] if self.sum_over_shards else [[bucket] for bucket in buckets]:
            measured = [_direction(bucket) for bucket in together]
            squares = self._whole_sums(together, [sums for _, sums in measured], columns=2)
            for bucket, (move, _), whole in zip(together, measured, squares, strict=True):
                move(*_trust_and_rate(bucket, whole))


def _direction(bucket: Bucket) -> tuple[Callable[[Tensor, float], None], Tensor]:
    """Advance the moments. Return `move(trust, rate)`, and a row of (|p|², |u|²) for each tensor."""
    if bucket.skip is None and (kernel := kernel_for("lamb_direction", bucket.params[0])):
        options = (bucket.options[name] for name in ("betas", "eps", "weight_decay"))
        fused = kernel(bucket.params, bucket.grads, bucket.first, bucket.second, *options)
        if fused is not NotImplemented:
            return fused
    bucket.advance_moments(bucket.grads)
    direction = bucket.direction()

    def move(trust: Tensor, rate: float) -> None:
        torch._foreach_addcmul_(bucket.params, list(direction), trust.unbind(), -rate)

    return move, torch.stack([squared_norms(bucket.params), squared_norms(direction)], dim=1)


def _trust_and_rate(bucket: Bucket, squares: Tensor) -> tuple[Tensor, float]:
    options = bucket.options
    weight_norms, direction_norms = squares.sqrt().unbind(1)
    trust = (weight_norms / direction_norms).clamp(options["min_coeff"], options["max_coeff"])
    trust = trust.masked_fill((weight_norms == 0) | (direction_norms == 0), 1)
    if bucket.skip is not None:
        trust = trust.masked_fill(bucket.skip, 0)
    first_correction, second_correction = bucket.bias_corrections()
    return trust, options["lr"] * math.sqrt(second_correction) / first_correction
