"""The Adam that BERT was first trained with."""

import torch
from torch.optim.optimizer import ParamsT

from accel.errors import SettingsError
from accel.optim.moments import Bucket, MomentOptimizer
from accel.optim.norms import squared_norms


class BertAdam(MomentOptimizer):
    """No bias correction, decoupled decay, and each tensor's gradient clipped on its own.

    With `t_total`, the learning rate rises from 0 over the first `warmup` share of the steps and is
    lr × (1 − progress) afterwards, stopping at 0.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        warmup: The share of `t_total` over which it rises, or -1 for none.
        t_total: The number of steps, or -1 for a constant learning rate.
        betas: The decay rates of the two moments.
        eps: What is added to the denominator.
        weight_decay: The decoupled weight decay.
        max_grad_norm: The norm to which each tensor's gradient is clipped. 0 turns that off.

    Example:
        ```python
        optimizer = accel.optim.BertAdam(model.parameters(), lr=5e-5, warmup=0.1, t_total=1000)
        ```
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        warmup: float = -1,
        t_total: int = -1,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        if warmup != -1 and not 0 <= warmup < 1:
            raise SettingsError(
                f"warmup is {warmup}; give a share of t_total from 0 to below 1, or -1 for none."
            )
        own = {"warmup": warmup, "t_total": t_total, "max_grad_norm": max_grad_norm}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **own})

    def _update(self, buckets: list[Bucket]) -> None:
        squares = self._whole_sums(buckets, [squared_norms(bucket.grads)[:, None] for bucket in buckets], 1)
        for bucket, square in zip(buckets, squares, strict=True):
            grads, limit = bucket.grads, bucket.options["max_grad_norm"]
            if limit > 0:
                shrink = (limit / (square[:, 0].sqrt() + 1e-6)).clamp(max=1)
                grads = list(torch._foreach_mul(grads, shrink.unbind()))
            bucket.advance_moments(grads)
            direction = list(bucket.direction())
            if bucket.skip is not None:
                torch._foreach_mul_(direction, bucket.unless_skipped(1, 0))
            torch._foreach_add_(bucket.params, direction, alpha=-_rate(bucket))


def _rate(bucket: Bucket) -> float:
    lr, warmup, total = (bucket.options[name] for name in ("lr", "warmup", "t_total"))
    if total <= 0:
        return lr
    progress = (bucket.step - 1) / total
    return lr * (progress / warmup if progress < warmup else max(0.0, 1 - progress))
