"""Adam and AdamW from multi-tensor operations, for where no fused kernel has the same maths."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from accel.optim.moments import Bucket, MomentOptimizer


class Adam(MomentOptimizer):
    """With `decoupled`, decay shrinks the weights (AdamW); without, it is added to the gradient."""

    def __init__(self, params: ParamsT, decoupled: bool, **options: Any) -> None:
        super().__init__(params, {"weight_decay": 0.0, "decoupled": decoupled, **options})

    def _update(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            lr, decay = bucket.options["lr"], bucket.options["weight_decay"]
            grads = bucket.grads
            if decay and bucket.options["decoupled"]:
                torch._foreach_mul_(bucket.params, bucket.unless_skipped(1 - lr * decay, 1))
            elif decay:
                grads = list(torch._foreach_add(grads, bucket.params, alpha=decay))
            bucket.advance_moments(grads)
            first_correction, second_correction = bucket.bias_corrections()
            denominators = torch._foreach_sqrt(bucket.second)
            torch._foreach_div_(denominators, math.sqrt(second_correction))
            torch._foreach_add_(denominators, bucket.options["eps"])
            if bucket.skip is not None:
                torch._foreach_mul_(denominators, bucket.unless_skipped(1, math.inf))
            torch._foreach_addcdiv_(bucket.params, bucket.first, denominators, -lr / first_correction)
