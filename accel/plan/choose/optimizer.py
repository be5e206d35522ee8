"""Choosing the optimizer's kernel. A kernel is used only where its maths is that of the optimizer."""

from accel.backends.optimizer_kernels import (
    ADAM,
    APEX_FUSED,
    MULTI_TENSOR,
    OPTIMIZER_KERNELS,
    OptimizerKernel,
    optimizer_kernel,
)
from accel.errors import SettingsError, suggest
from accel.plan.draft import Draft
from accel.plan.values import shown


def choose_optimizer(draft: Draft) -> None:
    settings = draft.settings
    optimizer = settings.optimizer
    _check_kernel_name(draft)
    if optimizer != "lamb":
        draft.no_effect("the optimizer is not lamb", "min_coeff", "max_coeff")
    elif settings.min_coeff > settings.max_coeff:
        raise SettingsError(
            f"{draft.as_written('min_coeff')} is above {draft.as_written('max_coeff')}. Lower the first."
        )
    if settings.eps is None:
        usual = 1e-6 if optimizer in ("bert-adam", "apex-lamb") else 1e-8
        draft.choose("eps", usual, "the optimizer's usual value")
    if not isinstance(optimizer, str):
        return _take_scripts_own(draft, is_factory=callable(optimizer))
    if optimizer == "bert-adam":
        if settings.bias_correction:
            draft.no_effect("bert-adam has no bias correction", "bias_correction")
        draft.choose("bias_correction", False, "bert-adam has none")
    _choose_kernel(draft, optimizer)


def _check_kernel_name(draft: Draft) -> None:
    """A backend may bring kernels of its own, so the names are known only once the backend is."""
    name = draft.settings.optimizer_kernel
    known = list(dict.fromkeys(("auto", *OPTIMIZER_KERNELS, *draft.capabilities.optimizer_kernels)))
    if name not in known:
        raise SettingsError(
            f"{draft.request.origin('optimizer_kernel')} cannot be {shown(name)}.{suggest(name, known)} "
            f"Use one of {', '.join(known)}."
        )


def _take_scripts_own(draft: Draft, is_factory: bool) -> None:
    reason = "your own optimizer"
    if _gets_shards(draft):
        reason += ", given this rank's part of each tensor"
    draft.choose("optimizer_kernel", "factory" if is_factory else "own", reason)
    if not draft.request.asked("lr"):
        draft.reasons["lr"] = "not used: each of your parameter groups keeps its learning rate"
    unused = ("optimizer_kernel", "betas", "eps", "bias_correction")
    if is_factory:
        return draft.no_effect("your factory makes the optimizer", *unused)
    draft.no_effect("your optimizer has its own options", *unused, "weight_decay")
    draft.reasons["weight_decay"] = "not used: each of your parameter groups keeps its decay"


def _choose_kernel(draft: Draft, optimizer: str) -> None:
    asked = (
        None
        if draft.settings.optimizer_kernel == "auto"
        else optimizer_kernel(draft.settings.optimizer_kernel)
    )
    if optimizer == "apex-lamb":
        return _choose_apex_lamb(draft, asked or APEX_FUSED)
    if asked:
        if problem := _why_not(draft, asked):
            raise SettingsError(
                f"{draft.as_written('optimizer_kernel')} cannot run: {problem}. Use --optimizer-kernel auto."
            )
        return
    if _is_offloaded(draft):
        place = "optimizer state in host memory"
        candidates = [kernel for kernel in OPTIMIZER_KERNELS.values() if kernel.on_host]
    else:
        place = draft.capabilities.hardware
        candidates = [optimizer_kernel(name) for name in draft.capabilities.optimizer_kernels]
    chosen, reason, passed_over = MULTI_TENSOR, f"accel's own {optimizer}", []
    for kernel in candidates:
        if not (problem := _why_not(draft, kernel)):
            chosen, reason = kernel, f"the first choice for {place} that can run"
            break
        passed_over.append(f"not {kernel.name}: {problem}")
    draft.choose("optimizer_kernel", chosen.name, "; ".join([reason, *passed_over]))


def _choose_apex_lamb(draft: Draft, kernel: OptimizerKernel) -> None:
    if problem := _why_not(draft, kernel):
        raise SettingsError(
            f"{draft.as_written('optimizer')} is apex's own FusedLAMB, which cannot run: {problem}. "
            "Use --optimizer lamb, which has no global gradient norm and clamps the trust ratio."
        )
    if not draft.settings.weight_decay:
        draft.notes.append(
            "At weight decay 0 apex-lamb is Adam: apex applies its trust ratio only to tensors that "
            "decay. Set --weight-decay, or use --optimizer lamb, which applies it to every tensor."
        )
    draft.choose("optimizer_kernel", kernel.name, "apex-lamb is apex's own FusedLAMB")


def _why_not(draft: Draft, kernel: OptimizerKernel) -> str | None:
    optimizer, capabilities = str(draft.settings.optimizer), draft.capabilities
    if optimizer not in kernel.optimizers:
        return f"it has no {optimizer}"
    if kernel is MULTI_TENSOR:
        return None
    if optimizer in ADAM and not draft.settings.bias_correction:
        return "Adam without bias correction is left to accel's own kernel"
    if _is_offloaded(draft) and not kernel.on_host:
        return "the optimizer state is in host memory"
    if not (kernel.on_host and (_is_offloaded(draft) or capabilities.host_memory)):
        if kernel.name not in capabilities.optimizer_kernels:
            return f"{kernel.name} is not for {capabilities.hardware}"
        if reason := capabilities.unsupported_optimizers.get(f"{kernel.name} {optimizer}"):
            return reason
    if _gets_shards(draft) and optimizer not in kernel.on_shards:
        return "it needs whole tensors, and this layout gives each rank shards"
    library = draft.machine.library(kernel.library)
    problem = library.why_not(kernel.name) or library.why_not(optimizer)
    return problem.rstrip(".") if problem else None


def _gets_shards(draft: Draft) -> bool:
    return draft.engine.partitions or draft.mesh.is_split


def _is_offloaded(draft: Draft) -> bool:
    return draft.settings.offloads_optimizer and not draft.capabilities.host_memory
