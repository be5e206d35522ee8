"""Choosing the optimizer's kernel and the schedule. A kernel is used only where its maths is the rule's."""

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.ds_config.schedules import SCHEDULES
from accel.plan.resolve import Precedence
from accel.plan.schedule import Schedule

_ADAM = ("adamw", "adam")
_RULES_OF = {
    "torch-fused": _ADAM,
    "apex-fused": (*_ADAM, "apex-lamb"),
    "npu-fused": _ADAM,
    "deepspeed-cpu": _ADAM,
    "deepspeed-fused": (*_ADAM, "lamb"),
}
_OURS = "multi-tensor"
_HOST_KERNELS = ("deepspeed-cpu", "torch-fused")


def choose_optimizer(draft: Draft) -> None:
    settings = draft.settings
    rule = settings.optimizer
    if rule != "lamb":
        draft.no_effect("the optimizer is not lamb", "min_coeff", "max_coeff")
    elif settings.min_coeff > settings.max_coeff:
        raise SettingsError(f"{draft.wish('min_coeff')} is above {draft.wish('max_coeff')}. Lower the first.")
    if settings.eps is None:
        draft.choose(
            "eps", 1e-6 if rule in ("bert-adam", "apex-lamb") else 1e-8, "the optimizer's usual value"
        )
    if not isinstance(rule, str):
        return _take_scripts_own(draft, is_factory=callable(rule))
    if rule == "bert-adam":
        if settings.bias_correction:
            draft.no_effect("bert-adam has no bias correction", "bias_correction")
        draft.choose("bias_correction", False, "bert-adam has none")
    _choose_kernel(draft, rule)


def _take_scripts_own(draft: Draft, is_factory: bool) -> None:
    pieces = ", given this rank's part of each tensor" * _is_sharded(draft)
    draft.choose("optimizer_kernel", "factory" if is_factory else "own", "your own optimizer" + pieces)
    if not draft.request.asked("lr"):
        draft.reasons["lr"] = "not used: each of your parameter groups keeps its learning rate"
    unused = ("optimizer_kernel", "betas", "eps", "bias_correction")
    if is_factory:
        return draft.no_effect("your factory makes the optimizer", *unused)
    draft.no_effect("your optimizer has its own options", *unused, "weight_decay")
    draft.reasons["weight_decay"] = "not used: each of your parameter groups keeps its decay"


def _choose_kernel(draft: Draft, rule: str) -> None:
    wanted = draft.settings.optimizer_kernel
    if rule == "apex-lamb":
        if problem := _why_not(draft, "apex-fused" if wanted == "auto" else wanted):
            raise SettingsError(
                f"{draft.wish('optimizer')} is apex's own FusedLAMB, which cannot run: {problem}. "
                "Use --optimizer lamb, which has no global gradient norm and clamps the trust ratio."
            )
        if not draft.settings.weight_decay:
            draft.notes.append(
                "At weight decay 0 apex-lamb is Adam: apex applies its trust ratio only to tensors that "
                "decay. Set --weight-decay, or use --optimizer lamb, which applies it to every tensor."
            )
        return draft.choose("optimizer_kernel", "apex-fused", "apex-lamb is apex's own FusedLAMB")
    if wanted != "auto":
        if problem := _why_not(draft, wanted):
            raise SettingsError(
                f"{draft.wish('optimizer_kernel')} cannot run: {problem}. Use --optimizer-kernel auto."
            )
        return
    offloaded = _is_offloaded(draft)
    passed_over: list[str] = []
    for kernel in (*(_HOST_KERNELS if offloaded else draft.capabilities.optimizer_kernels), _OURS):
        problem = _why_not(draft, kernel)
        if not problem:
            place = "optimizer state in host memory" if offloaded else draft.capabilities.hardware
            reason = (
                f"accel's own {rule}" if kernel == _OURS else f"the first choice for {place} that can run"
            )
            return draft.choose("optimizer_kernel", kernel, "; ".join([reason, *passed_over]))
        passed_over.append(f"not {kernel}: {problem}")


def _why_not(draft: Draft, kernel: str) -> str | None:
    settings, machine, capabilities = draft.settings, draft.machine, draft.capabilities
    rule = settings.optimizer
    if kernel == _OURS and rule != "apex-lamb":
        return None
    if rule not in _RULES_OF.get(kernel, ()):
        return f"it has no {rule}"
    if rule in _ADAM and not settings.bias_correction:
        return "Adam without bias correction is left to accel's own kernel"
    on_host = _is_offloaded(draft) or (capabilities.host_memory and kernel in _HOST_KERNELS)
    if kernel not in (_HOST_KERNELS if on_host else capabilities.optimizer_kernels):
        return (
            "the optimizer state is in host memory"
            if on_host
            else f"{kernel} is not for {capabilities.hardware}"
        )
    if not on_host and (reason := capabilities.unsupported_optimizers.get(f"{kernel} {rule}")):
        return reason
    if _is_sharded(draft) and (rule not in _ADAM or kernel == "npu-fused"):
        return "it needs whole tensors, and this layout gives each rank pieces"
    problem = None
    if kernel == "apex-fused":
        problem = machine.apex.why_not("apex-lamb" if rule == "apex-lamb" else kernel)
    elif kernel.startswith("deepspeed"):
        problem = machine.deepspeed.why_not(kernel)
    return problem.rstrip(".") if problem else None


def _is_sharded(draft: Draft) -> bool:
    return draft.settings.engine in ("fsdp", "deepspeed") or draft.model_ranks > 1


def _is_offloaded(draft: Draft) -> bool:
    return draft.settings.offload in ("optimizer", "all") and not draft.capabilities.host_memory


def choose_schedule(draft: Draft) -> Schedule:
    request, config = draft.request, draft.request.deepspeed
    scheduler = config.scheduler if config else None
    options = dict(config.scheduler_options) if config else {}
    if scheduler and request.precedence("schedule") > Precedence.DEEPSPEED:
        draft.reasons["schedule"] = f"set by --schedule, which won over {scheduler}"
        scheduler, options = None, {}
    if scheduler == "WarmupCosineLR":
        ratio = options.pop("cos_min_ratio", 1e-4)
        if request.precedence("min_lr") < Precedence.GIVEN:
            draft.choose("min_lr", ratio * draft.settings.lr, f"WarmupCosineLR's cos_min_ratio of {ratio:g}")
        else:
            draft.reasons["min_lr"] = (
                f"set by --min-lr, which won over WarmupCosineLR's cos_min_ratio of {ratio:g}"
            )

    settings = draft.settings
    warms_up = scheduler not in ("OneCycle", "LRRangeTest")
    if scheduler == "LRRangeTest" or (settings.schedule == "constant" and not scheduler):
        draft.no_effect("the rate does not decay; see --schedule", "min_lr")
    elif settings.min_lr > settings.lr and (isinstance(settings.optimizer, str) or request.asked("lr")):
        raise SettingsError(f"{draft.wish('min_lr')} is above {draft.wish('lr')}. Lower --min-lr.")
    if warms_up and settings.schedule != "constant" and settings.steps is None:
        raise SettingsError(
            f"{draft.wish('schedule')} decays to the end of the run, so it needs --steps. Give it."
        )
    if not warms_up:
        draft.no_effect(f"{scheduler} has no warm-up", "warmup")
    elif settings.steps is not None and settings.warmup > settings.steps:
        draft.notes.append(
            f"The run ends at step {settings.steps}, before its warm-up of {settings.warmup} does."
        )

    if scheduler and config:
        draft.reasons["schedule"] = f"DeepSpeed's {scheduler}, rate for rate, from {config.name}"
        if warms_up and settings.warmup:
            draft.reasons["schedule"] += f"; its warm-up is {options.get('warmup_type', 'log')}"
    kind = SCHEDULES[scheduler] if scheduler else Schedule
    return kind(settings.lr, settings.schedule, settings.warmup, settings.steps, settings.min_lr, **options)
