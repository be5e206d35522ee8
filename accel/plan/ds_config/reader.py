"""From a DeepSpeed config to settings. Each key is honoured, passed on, noted as unused, or refused."""

from collections.abc import Mapping
from pathlib import Path

from accel.errors import SettingsError
from accel.plan.ds_config.keys import PASSED_SIZES, PASSED_SWITCHES
from accel.plan.ds_config.optimizer import read_optimizer, read_scheduler
from accel.plan.ds_config.section import AUTO, DeepSpeedConfig, Section
from accel.plan.jsonfile import read_json

_DTYPE_NAMES = {
    "fp16": ("fp16", "float16", "half", "torch.float16"),
    "bf16": ("bf16", "bfloat16", "torch.bfloat16"),
}


def read_deepspeed_config(source: str | Mapping[str, object]) -> DeepSpeedConfig:
    config = DeepSpeedConfig(Path(source).name if isinstance(source, str) else "the DeepSpeed config")
    top = Section(config, "", read_json(source) if isinstance(source, str) else source)
    _read_batch(top)
    top.imply("clip", 0.0, f"{config.name} asks for no clipping")
    if top.raw("gradient_clipping") is AUTO:
        del config.implied["clip"]
    top.honour("gradient_clipping", "clip")
    top.pass_on("communication_data_type", str, choices=("fp32", "fp16", "bf16"))
    _read_precision(top)
    with top.section("optimizer") as optimizer:
        read_optimizer(optimizer)
    with top.section("scheduler") as scheduler:
        read_scheduler(scheduler)
    if isinstance(switch := top.raw("zero_optimization"), bool):  # The oldest form, which means stage 1.
        top.assign("zero_optimization", "zero", int(switch))
    else:
        with top.section("zero_optimization") as zero:
            _read_zero(zero)
    with top.section("pipeline") as pipeline:
        pipeline.honour("stages", "pipeline")
    with top.section("tensor_parallel") as tensor:
        tensor.honour("autotp_size", "tensor_parallel")
    _read_trackers(top)
    top.close()
    return config


def _read_batch(top: Section) -> None:
    top.honour("train_batch_size", "batch")
    top.honour("train_micro_batch_size_per_gpu", "micro_batch")
    top.honour("gradient_accumulation_steps", "accumulation")
    config = top.config
    sized = {"batch", "accumulation"} & {*config.values, *config.automatic}
    if "micro_batch" in config.values and not sized:
        top.imply("accumulation", 1, f"DeepSpeed's default, as {config.name} gives only a micro-batch")


def _read_precision(top: Section) -> None:
    switches: dict[str, tuple[object, str | None]] = {}
    with top.section("fp16") as fp16:
        switches[fp16.key("enabled")] = (fp16.get("enabled", bool), "fp16")
        fp16.honour("loss_scale", "loss_scale")
        fp16.honour("loss_scale_window", "loss_scale_window")
        fp16.honour("hysteresis", "loss_scale_hysteresis", 2 if fp16.content else None)
        fp16.honour("min_loss_scale", "min_loss_scale")
        power = fp16.get("initial_scale_power", int, least=0, below=128)
        if isinstance(power, int):
            fp16.assign("initial_scale_power", "initial_loss_scale", 2.0**power)
    for name in ("bf16", "bfloat16"):
        with top.section(name) as bf16:
            switches[bf16.key("enabled")] = (bf16.get("enabled", bool), "bf16")
    with top.section("torch_autocast") as autocast:
        dtype = autocast.get("dtype", str, choices=_DTYPE_NAMES["fp16"] + _DTYPE_NAMES["bf16"])
        half = next((name for name, spellings in _DTYPE_NAMES.items() if dtype in spellings), None)
        switches[autocast.key("enabled")] = (autocast.get("enabled", bool), half)

    config = top.config
    enabled = {key: precision for key, (switch, precision) in switches.items() if switch is True}
    automatic = [key for key, (switch, _) in switches.items() if switch is AUTO]
    if len(set(enabled.values()) - {None}) > 1:
        raise SettingsError(f"{' and '.join(enabled)} are both true in {config.name}. Set one to false.")
    if enabled:
        key, precision = next(iter(enabled.items()))
        config.values["precision"] = (precision or "auto", key)
    elif automatic:
        config.automatic["precision"] = automatic[0]
    else:
        top.imply("precision", "fp32", f"{config.name} enables neither fp16 nor bf16")


def _read_zero(zero: Section) -> None:
    zero.honour("stage", "zero")
    if zero.raw("mics_shard_size") in (-1, 0):
        zero.ignore("mics_shard_size", "it is switched off")
    elif zero.raw("stage") in (0, 1, 2):
        zero.ignore("mics_shard_size", "MiCS belongs to ZeRO stage 3")
    else:
        zero.honour("mics_shard_size", "shards")
    for name in PASSED_SWITCHES:
        zero.pass_on(name, bool)
    for name in PASSED_SIZES:
        zero.pass_on(
            name, int, least=1 if name.endswith(("reduce_bucket_size", "allgather_bucket_size")) else 0
        )
    optimizer = _offload_key(zero, "offload_optimizer", "cpu_offload")
    parameters = _offload_key(zero, "offload_param", "cpu_offload_param", "cpu_offload_params")
    if optimizer and parameters:
        zero.config.values["offload"] = ("all", f"{optimizer} and offload_param")
    elif key := optimizer or parameters:
        zero.config.values["offload"] = ("optimizer" if optimizer else "parameters", key)


def _offload_key(zero: Section, name: str, *older_names: str) -> str | None:
    """The key that turns this kind of offload on, if one does."""
    older = [zero.key(older_name) for older_name in older_names if zero.get(older_name, bool) is True]
    with zero.section(name) as offload:
        device = offload.get("device", str, choices=("none", "cpu", "nvme"))
        offload.pass_on("pin_memory", bool)
    if device == "nvme":
        raise SettingsError(
            f'{offload.label("device")} is "nvme", and accel offloads to host memory only. Use "cpu".'
        )
    return offload.path if device == "cpu" else next(iter(older), None)


def _read_trackers(top: Section) -> None:
    trackers = []
    for name, keys in (
        ("tensorboard", {"job_name": "job_name"}),
        ("wandb", {"project": "wandb_project", "group": "wandb_group", "team": "wandb_team"}),
    ):
        with top.section(name) as tracker:
            enabled = tracker.get("enabled", bool) is True
            if enabled:
                trackers.append(name)
            for key, setting in keys.items():
                if enabled and tracker.raw(key):
                    tracker.honour(key, setting)
                else:
                    tracker.ignore(key, "it is switched off")
    if trackers:
        top.assign(" and ".join(f"{name}.enabled" for name in trackers), "tracker", tuple(trackers))
