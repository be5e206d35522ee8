"""Rules of an Ascend machine that no operator can enforce."""

from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from accel.simulators import rules


def refuse_cuda() -> None:
    def start_cuda() -> NoReturn:
        raise rules.broken(
            "cuda",
            "An Ascend machine has no CUDA, nor has a process that loaded the simulator. Use .to(hw.device) "
            "and the methods of hw = accel.get_accelerator(), or call accel.redirect_cuda() first.",
            rules.CudaError,
        )

    torch.cuda._lazy_init = start_cuda


def replaced_gradient() -> rules.RuleError:
    return rules.broken(
        "fused-optimizer",
        "a .grad tensor was replaced, so the card would go on applying the old one. "
        "Clear gradients with optimizer.zero_grad(), never by setting them to None.",
    )


def watch_fused_optimizers() -> None:
    """The vendor's read only the flat buffers that they moved the gradients into, and say nothing."""

    def check(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not getattr(optimizer, "is_params_grads_combined", False):
            return
        for parameters, flat in zip(
            optimizer.params_all_group, optimizer.grads_all_group_combined, strict=True
        ):
            for parameter in parameters:
                if (
                    parameter.grad is None
                    or not 0 <= parameter.grad.data_ptr() - flat.data_ptr() < flat.nbytes
                ):
                    return rules.refuse(replaced_gradient())

    register_optimizer_step_pre_hook(check)
