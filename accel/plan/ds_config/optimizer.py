"""A DeepSpeed config's optimizer and scheduler."""

from typing import TYPE_CHECKING

from accel.errors import SettingsError, suggest
from accel.plan.ds_config.section import AUTO, Section
from accel.plan.values import Limits, shown

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPTIMIZERS = ("Adam", "AdamW", "Lamb")
_DROPPED_OPTIMIZERS = {"onebitadam": "Adam", "zerooneadam": "Adam", "onebitlamb": "Lamb"}
# Each scheduler's shape after the warm-up, as --schedule names it.
_SCHEDULERS = {
    "WarmupLR": "constant",
    "WarmupDecayLR": "linear",
    "WarmupCosineLR": "cosine",
    "OneCycle": "linear",
    "LRRangeTest": "linear",
}


def read_optimizer(section: Section) -> None:
    if not section.content:
        return
    written = str(section.raw("type")).strip().lower()
    if written in _DROPPED_OPTIMIZERS:
        raise SettingsError(
            f"{section.label('type')} is {shown(section.raw('type'))}, and DeepSpeed itself has dropped "
            f'the 1-bit optimizers. Use "{_DROPPED_OPTIMIZERS[written]}", and remove freeze_step, cuda_aware '
            "and comm_backend_name from its params."
        )
    kind = _type_of(section, _OPTIMIZERS)
    with section.section("params") as params:
        optimizer, default_decay = kind.lower(), 0.0
        if kind == "Lamb":
            params.honour("min_coeff", "min_coeff", 0.01)
            params.honour("max_coeff", "max_coeff", 10.0)
        else:
            coupled = params.get("adam_w_mode", bool) is False
            if coupled and kind == "AdamW":
                params.ignore("adam_w_mode", "the type AdamW always decouples the decay")
            optimizer = "adam" if coupled and kind == "Adam" else "adamw"
            if optimizer == "adamw" and params.content.get("torch_adam") is True:
                default_decay = 0.01  # That of torch.optim.AdamW.
        section.assign("type", "optimizer", optimizer)
        params.honour("lr", "lr", 1e-3)
        params.honour("betas", "betas", (0.9, 0.999))
        params.honour("eps", "eps")
        params.honour("weight_decay", "weight_decay", default_decay)
        params.honour("bias_correction", "bias_correction")
    reason = f"{section.config.name} has an optimizer and no scheduler"
    for setting, value in (("schedule", "constant"), ("warmup", 0), ("min_lr", 0.0)):
        section.imply(setting, value, reason)


def read_scheduler(section: Section) -> None:
    if not section.content:
        return
    config = section.config
    config.scheduler = _type_of(section, tuple(_SCHEDULERS))
    section.assign("type", "schedule", _SCHEDULERS[config.scheduler])
    for setting in ("warmup", "min_lr"):
        config.implied.pop(setting, None)
    optimizer_lr = config.values.get("lr")
    with section.section("params") as params:
        if config.scheduler == "OneCycle":
            _read_one_cycle(params)
        elif config.scheduler == "LRRangeTest":
            _overriding_lr(params, "lr_range_test_min_lr", 1e-3)
            _option(params, "lr_range_test_step_size", int, least=1)
            _option(params, "lr_range_test_step_rate", float, least=0)
            _option(params, "lr_range_test_staircase", bool)
        else:
            _read_warmup(params, config.scheduler)
    if optimizer_lr and optimizer_lr[0] != config.values["lr"][0]:
        config.no_effect[optimizer_lr[1]] = (
            f"{config.scheduler} sets the learning rate, as it does in DeepSpeed"
        )


def _read_warmup(params: Section, scheduler: str) -> None:
    params.honour("warmup_num_steps", "warmup", 1000)
    _option(params, "warmup_type", str, choices=("log", "linear"))
    if scheduler == "WarmupLR":
        params.ignore("total_num_steps", "WarmupLR does not decay")
    else:
        params.honour("total_num_steps", "steps")
    if scheduler == "WarmupCosineLR":
        _option(params, "warmup_min_ratio", float, least=0)
        _option(params, "cos_min_ratio", float, least=0)
        return
    params.honour("warmup_min_lr", "min_lr", 0.0)
    if scheduler == "WarmupLR":
        params.honour("warmup_max_lr", "lr")
    else:
        _overriding_lr(params, "warmup_max_lr", 1e-3)


def _read_one_cycle(params: Section) -> None:
    if params.get("cycle_momentum", bool) is not False:
        raise SettingsError(
            f"OneCycle in {params.config.name} also cycles the momentum, and accel keeps the betas fixed. "
            f'Add "cycle_momentum": false to {params.path}.'
        )
    for name, setting in (("cycle_min_lr", "min_lr"), ("cycle_max_lr", "lr")):
        if params.raw(name) is None:
            raise SettingsError(f"OneCycle needs {params.label(name)}. Add it.")
        params.honour(name, setting)
    _option(params, "decay_lr_rate", float, least=0)
    _option(params, "cycle_first_step_size", int, least=1)
    for name in (
        "cycle_second_step_size",
        "cycle_first_stair_count",
        "cycle_second_stair_count",
        "decay_step_size",
    ):
        _option(params, name, int, least=0)


def _overriding_lr(params: Section, name: str, default: float) -> None:
    """A scheduler's learning rate. In DeepSpeed even its default overrides the optimizer's."""
    params.honour(name, "lr", default)
    if params.raw(name) is None and "lr" in params.config.values:
        params.config.values["lr"] = (default, f"DeepSpeed's default for {params.key(name)}")


def _option(params: Section, name: str, kind: type, **limits: "Unpack[Limits]") -> None:
    value = params.get(name, kind, **limits)
    if value is not None and value is not AUTO:
        params.config.scheduler_options[name] = value


def _type_of(section: Section, known: tuple[str, ...]) -> str:
    written = section.raw("type")
    for name in known:
        if isinstance(written, str) and written.strip().lower() == name.lower():
            return name
    if written is None:
        section.raw("params")
        section.close()  # A misspelt "type" is the likelier cause.
        raise SettingsError(f"{section.label('type')} is missing. Add one of {', '.join(known)}.")
    raise SettingsError(
        f"{section.label('type')} cannot be {shown(written)}.{suggest(str(written), known)} "
        f"Use one of {', '.join(known)}, or remove the {section.path} section."
    )
