"""The settings that `accel.prepare` acts on, as typed keywords."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TypedDict

from accel.plan.settings import OptimizerChoice


class PrepareSettings(TypedDict, total=False):
    """For `**settings: Unpack[PrepareSettings]`. None leaves a setting out. `Settings` describes each."""

    batch: int | None
    micro_batch: int | None
    accumulation: int | None
    steps: int | None
    seed: int | None

    optimizer: OptimizerChoice | None
    optimizer_kernel: str | None
    lr: float | None
    min_lr: float | None
    schedule: str | None
    warmup: int | None
    weight_decay: float | None
    betas: Sequence[float] | None
    eps: float | None
    bias_correction: bool | None
    min_coeff: float | None
    max_coeff: float | None
    clip: float | None

    backend: str | None
    precision: str | None
    loss_scale: float | None
    initial_loss_scale: float | None
    min_loss_scale: float | None
    loss_scale_window: int | None
    loss_scale_hysteresis: int | None
    tf32: bool | None
    compile: bool | None
    fuse: bool | None
    kernels: bool | None
    checkpoint_activations: bool | None
    offload_activations: bool | None
    tile_linear: int | None

    nproc: int | None
    engine: str | None
    zero: int | None
    offload: str | bool | None
    pipeline: int | None
    tensor_parallel: int | None
    shards: int | None
    bucket_mb: float | None
    message_size: int | None
    delay_allreduce: bool | None
    find_unused_parameters: bool | None

    config: str | PathLike[str] | None
    deepspeed_config: str | PathLike[str] | Mapping[str, object] | None
