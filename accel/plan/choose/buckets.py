"""How the data-parallel ranks reduce their gradients: bucket sizes, delay and unused parameters."""

from accel.errors import SettingsError
from accel.plan.draft import Draft

_FP32_PER_MIB = 2**20 // 4


def choose_buckets(draft: Draft) -> None:
    settings, engine, is_split = draft.settings, draft.engine, draft.mesh.is_split
    if not engine.data_parallel:
        draft.no_effect("one copy of the model reduces nothing", "find_unused_parameters")
    elif draft.shape.static_graph:
        draft.no_effect("every pass of this model uses every parameter", "find_unused_parameters")
    if is_split:
        why = "a split model reduces its gradients block by block"
        return draft.no_effect(why, "delay_allreduce", "bucket_mb", "message_size")
    if not engine.can_delay_allreduce:
        draft.no_effect(f"{engine.name} cannot delay its reduction", "delay_allreduce")
    if settings.zero not in engine.bucket_stages:
        return draft.no_effect(f"{engine.name} takes no bucket size here", "bucket_mb", "message_size")
    if settings.message_size and draft.request.asked("bucket_mb"):
        raise SettingsError(
            f"{draft.as_written('bucket_mb')} and {draft.as_written('message_size')} both size the buckets. "
            "Keep one."
        )
    if settings.message_size:
        reason = f"{draft.as_written('message_size')}, in fp32 gradients"
        draft.choose("bucket_mb", settings.message_size / _FP32_PER_MIB, reason)
    elif engine.buckets_in_elements:
        elements = max(1, int(settings.bucket_mb * _FP32_PER_MIB))
        draft.choose("message_size", elements, f"{settings.bucket_mb:g} MiB of fp32 gradients")
    if settings.delay_allreduce and engine.buckets_in_elements:
        draft.no_effect("the reduction is delayed, and not in buckets", "bucket_mb", "message_size")
