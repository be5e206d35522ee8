"""DeepSpeed's config. It shards and communicates; scaling, clipping and the maths are ours."""

from copy import deepcopy
from typing import Any

from accel.backends.capabilities import Capabilities
from accel.plan.plan import Plan
from accel.plan.shape import ModelShape
from accel.precision import compute_format


def engine_config(plan: Plan, shape: ModelShape, capabilities: Capabilities) -> dict[str, Any]:
    settings = plan.settings
    stage = settings.zero or 0
    config = deepcopy(dict(plan.passed_on))
    # DeepSpeed allocates its buckets whole, and its default of 5e8 elements dwarfs a small model.
    bucket = max(1024, min(shape.parameters, int(settings.bucket_mb * 2**20 / 4)))
    zero = {"reduce_bucket_size": bucket, "allgather_bucket_size": max(bucket, shape.largest_tensor)}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_param_persistence_threshold": 0}
    zero |= config.get("zero_optimization", {})
    zero["reduce_bucket_size"] = min(int(zero["reduce_bucket_size"]), max(1024, shape.parameters))
    # DeepSpeed wants an even number.
    zero["allgather_bucket_size"] += zero["allgather_bucket_size"] % 2
    # One group, so that one call of our update sees every gradient.
    zero |= {"stage": stage, "sub_group_size": 2**62}
    if stage < 2:
        zero["overlap_comm"] = False
    if stage in (1, 2) and settings.offload == "none":
        zero["compute_grad_norm"] = False
    for key, wanted in (("offload_optimizer", "optimizer"), ("offload_param", "parameters")):
        given: Any = zero.pop(key, None) or {}
        if settings.offload in (wanted, "all"):
            pinned = capabilities.pinned_memory and given.get("pin_memory", True)
            zero[key] = {**given, "device": "cpu", "pin_memory": pinned}  # type: ignore[assignment]

    # Without ZeRO the engine keeps the masters itself.
    number_format = compute_format(settings.precision) if stage else "fp32"
    return config | {
        "train_micro_batch_size_per_gpu": settings.micro_batch or 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": number_format == "fp16", "loss_scale": 1.0},
        "bf16": {"enabled": number_format == "bf16"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
