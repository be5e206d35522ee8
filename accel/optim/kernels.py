"""Builds the optimizer that the plan chose."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from accel.backends import apex, deepspeed
from accel.backends.base import Accelerator
from accel.backends.optimizer_kernels import optimizer_kernel
from accel.errors import SettingsError
from accel.optim.adam import Adam
from accel.optim.bert_adam import BertAdam
from accel.optim.lamb import Lamb
from accel.plan.settings import Settings


class Parameters(list[Any]):
    """What a factory is given: parameters, or groups of them."""

    def __init__(self, items: Iterable[Any], named: Sequence[tuple[str, torch.Tensor]]) -> None:
        super().__init__(items)
        self._named = named

    def named_parameters(self) -> list[tuple[str, torch.Tensor]]:
        """The same tensors under the model's names, for a factory that makes its own groups."""
        return list(self._named)


def build_optimizer(
    groups: list[dict[str, Any]],
    settings: Settings,
    hw: Accelerator,
    named: Sequence[tuple[str, torch.Tensor]] = (),
) -> torch.optim.Optimizer:
    optimizer = _build(groups, settings, hw, named)
    if deepspeed.is_fused_adam(optimizer):
        deepspeed.count_steps_by_group(optimizer)
    return optimizer


def counts_steps_by_group(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the count that holds is group["step"], whatever a tensor's own state says."""
    return apex.is_optimizer(optimizer) or deepspeed.is_fused_adam(optimizer)


def _build(
    groups: list[dict[str, Any]],
    settings: Settings,
    hw: Accelerator,
    named: Sequence[tuple[str, torch.Tensor]],
) -> torch.optim.Optimizer:
    rule, kernel = settings.optimizer, settings.optimizer_kernel
    if callable(rule):
        # Without our decay the factory gets plain parameters, so that its own options apply.
        items = groups if settings.weight_decay else [p for group in groups for p in group["params"]]
        made = rule(Parameters(items, named))
        if not isinstance(made, torch.optim.Optimizer):
            raise SettingsError(
                f"The optimizer factory returned {type(made).__name__}. It must return a torch optimizer, "
                "as `lambda params: torch.optim.SGD(params, lr=0.1)` does."
            )
        given = {id(p) for group in groups for p in group["params"]}
        if any(
            id(p) not in given and p.requires_grad for group in made.param_groups for p in group["params"]
        ):
            raise SettingsError(
                "The optimizer factory used other tensors than those it was given, and they would never be "
                "updated. Use its argument, as `lambda params: torch.optim.SGD(params, lr=0.1)` does, and "
                "keep every trainable tensor inside the model."
            )
        return made
    assert isinstance(rule, str)
    options: dict[str, Any] = {"lr": settings.lr, "betas": tuple(settings.betas), "eps": settings.eps}
    if rule == "bert-adam":
        return BertAdam(groups, **options)
    library = optimizer_kernel(kernel).library
    if library == "torch":
        return (torch.optim.AdamW if rule == "adamw" else torch.optim.Adam)(groups, fused=True, **options)
    options["bias_correction"] = settings.bias_correction
    if rule == "lamb":
        options.update(min_coeff=settings.min_coeff, max_coeff=settings.max_coeff)
    if library == "accel":
        return Lamb(groups, **options) if rule == "lamb" else Adam(groups, rule == "adamw", **options)
    if library == "apex":
        return apex.fused_optimizer(rule, groups, **options)
    if library == "deepspeed":
        return deepspeed.fused_optimizer(kernel, rule, groups, hw.device_type, **options)
    return hw.fused_optimizer(kernel, groups, rule=rule, **options)
